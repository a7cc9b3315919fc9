from tests.support import run_python


def test_each_device_computes_only_its_shard():
    run_python(
        r"""
        import re, jax, jaxcnn, numpy as np
        from jaxcnn import backend
        from jaxcnn.backend.tuned_jit import rewrite_for_platform
        from tests.support import MODEL, generate_stripes

        placement = backend.Placement()
        init, train_step, _ = jaxcnn.make_steps(MODEL, augment=jaxcnn.Augment(rotation=5))
        state = jax.jit(init)(jax.random.key(0), generate_stripes(1)[0])
        state = placement.replicate(backend.to_host(state))
        for platform, size in (("cpu", 96), ("tpu", 100)):
            indices = placement.get_local_indices(size)
            batch = placement.shard_batch(jaxcnn.Batch(*(x[indices] for x in generate_stripes(size))), size)

            def run_step(state, batch):
                return train_step(state, jax.tree.map(lambda x: x[:size], batch))

            rewritten = rewrite_for_platform(run_step, platform, mixed=False)
            program = jax.jit(rewritten, out_shardings=placement.replicated_sharding)
            text = program.lower(state, batch).compile().as_text()
            assert "all-reduce" in text
            assert not re.search(r"= (f32|u8)\S+ all-gather", text)
        """,
        devices=8,
    )
