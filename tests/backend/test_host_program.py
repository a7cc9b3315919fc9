"""jaxcnn embedded in an application, with that application's JAX version, settings and allocator."""

import platform

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxcnn
from tests.support import run_python

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(4, 16, 16, 16)).astype(np.float32)
LAYER = nn.Conv(16, (3, 3))


@pytest.fixture(scope="module")
def variables():
    return LAYER.init(jax.random.key(0), X)


@jax.grad
def compute_gradient(variables, x):
    return (nn.max_pool(LAYER.apply(variables, x), (2, 2), (2, 2)) ** 2).mean()


def is_rewritten(variables):
    return "barrier" in jaxcnn.jit(compute_gradient).lower(variables, X).as_text()


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
        jax.enable_x64,
        jax.checking_leaks,
        lambda: jax.debug_nans(True),
    ],
    ids=["no jit", "ranks", "types", "x64", "leaks", "NaN"],
)
def test_jit_supports_jax_config_contexts(setting, variables):
    with setting():
        tuned, plain = (compile(compute_gradient)(variables, X) for compile in (jaxcnn.jit, jax.jit))
    np.testing.assert_allclose(tuned["params"]["kernel"], plain["params"]["kernel"], atol=1e-6)


def test_jit_decorates_method():
    class Scaler:
        factor = 3

        @jaxcnn.jit(static_argnums=0)
        def scale_input(self, x):
            return self.factor * x

    assert Scaler().scale_input(2.0) == Scaler.scale_input(Scaler(), 2.0) == 6


def test_jit_has_jax_jit_methods():
    calls = []
    compiled = jaxcnn.jit(lambda x: calls.append(x) or x + 1)
    assert compiled.eval_shape(X).shape == compiled.trace(X).out_info.shape == X.shape
    compiled(X)
    calls.clear()
    compiled(X)
    assert not calls
    compiled.clear_cache()
    compiled(X)
    assert calls


def test_environment_variable_disables_rewrites(variables, monkeypatch):
    assert is_rewritten(variables)
    monkeypatch.setenv("JAXCNN_REWRITES", "0")
    tuned, plain = (
        jaxcnn.jit(compute_gradient, precision="mixed"),
        jax.jit(jax.default_matmul_precision("float32")(compute_gradient)),
    )
    assert tuned.lower(variables, X).as_text() == plain.lower(variables, X).as_text()
    monkeypatch.setenv("JAXCNN_REWRITES", "off")
    with pytest.raises(jaxcnn.JaxcnnError, match=r"must be 0 \(disabled\)"):
        jaxcnn.jit(compute_gradient)


def test_installed_jax_version_is_listed_as_tested():
    from jaxcnn.backend.versions import TESTED_JAX_VERSIONS

    assert jax.__version__ in TESTED_JAX_VERSIONS, "Add it once the other tests pass under JAXCNN_REWRITES=1."


def test_untested_jax_version_trains_without_internals():
    out, err = run_python(
        """
        import sys, flax.linen, jax, jax.extend.core, optax, orbax.checkpoint
        jax.__version__ = "0.99.0"
        for name in ("find_top_trace", "jaxpr_as_fun", "JaxprEqn", "Jaxpr", "ClosedJaxpr", "Primitive"):
            delattr(jax.extend.core, name)

        import jaxcnn
        from tests.support import MODEL, create_dataset
        [getattr(jaxcnn, name) for name in dir(jaxcnn)]
        run = jaxcnn.fit(MODEL, create_dataset(), epochs=8, learning_rate=0.02)
        assert "jaxcnn.backend.rewrites" not in sys.modules
        print(run.metrics["test_accuracy"], run.manifest.environment["precision"])
        assert (run.path / "report.html").exists()
        """,
        JAXCNN_REWRITES="",
    )
    assert out.split() == ["1.0", "float32"]
    assert err.count("untested with jax 0.99.0") == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is configured")
def test_freed_memory_is_released_after_jit_fit_and_predict():
    out, _ = run_python(
        """
        import numpy as np, psutil, jaxcnn
        from tests.support import LINEAR, create_dataset, generate_stripes

        def measure_retained_megabytes():
            before, array = psutil.Process().memory_info().rss, np.ones(0)
            for _ in range(4):
                array = np.concatenate([array, np.ones(10_000_000)])
            del array
            return (psutil.Process().memory_info().rss - before) >> 20

        jaxcnn.jit(lambda x: x + 1)(1.0)
        print(measure_retained_megabytes())
        run = jaxcnn.fit(LINEAR, create_dataset(), epochs=1, report=False)
        print(measure_retained_megabytes())
        run.predict(generate_stripes(3000)[0])
        print(measure_retained_megabytes())
        """
    )
    assert [int(megabytes) < 20 for megabytes in out.split()] == [True] * 3, out
