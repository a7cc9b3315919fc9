import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxcnn
from jaxcnn.errors import InputError
from tests.support import LINEAR, MODEL, create_dataset, generate_stripes, run_python

PROGRAM_WITHOUT_JAXCNN = """
    import sys
    sys.modules.update(jaxcnn=None, flax=None, optax=None)
    import jax, numpy as np
    from pathlib import Path

    exported = jax.export.deserialize(bytearray(Path("out/model.jax").read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    images = np.load("images.npy")
    np.save("probabilities.npy", np.concatenate([exported.call(part) for part in (images[:1], images[1:])]))
"""


def fit_one_epoch(model, data=None, **options):
    return jaxcnn.fit(model, data or create_dataset(), epochs=1, report=False, verbose=False, **options)


def test_jax_export_matches_predict_without_jaxcnn():
    run = fit_one_epoch(MODEL, create_dataset().centered(), views="both", seeds=2)
    images, _ = generate_stripes(8, seed=5)
    _, description, weights = jaxcnn.export(run, "out/model.jax")
    np.save("images.npy", images)
    run_python(PROGRAM_WITHOUT_JAXCNN)
    expected = [list(prediction.probabilities.values()) for prediction in run.predict(images)]
    np.testing.assert_allclose(np.load("probabilities.npy"), expected, atol=1e-6)

    metadata = json.loads(description.read_text())
    assert metadata["classes"] == ["0", "1", "2"]
    assert (metadata["shape"], metadata["resize"]) == ([8, 8, 1], "stretch")
    saved = load_file(weights)
    assert len(saved) == len(jax.tree.leaves(run.ensemble))
    np.testing.assert_array_equal(
        saved["seed-1/params/head/kernel"], run.ensemble[1]["params"]["head"]["kernel"]
    )


def test_overwrite_replaces_only_an_earlier_export():
    run = fit_one_epoch(LINEAR)
    for name in ("config.json", "timm.safetensors"):
        Path(name).write_text("user data")
        with pytest.raises(InputError, match="not part of an export"):
            jaxcnn.export(run, stem := Path(name).stem, overwrite=True)
        assert (Path(name).read_text(), Path(stem).exists()) == ("user data", False)
    with pytest.raises(InputError, match="must be a local file"):
        jaxcnn.export(run, "runs", overwrite=True)
    jaxcnn.export(run, "model")
    with pytest.raises(InputError, match="model already exists"):
        jaxcnn.export(run, "model")
    jaxcnn.export(run, "model", overwrite=True)
    assert set(load_file("model.safetensors")) == {"params/head/kernel", "params/head/bias"}


def test_export_rejects_paths_owned_by_a_run():
    run = fit_one_epoch(LINEAR, out="run")
    Path("link").symlink_to("run")
    for name in (
        "run/run",
        "run/metrics",
        "link/run",
        "run/report.html",
        "run/checkpoints/2/record/metadata",
    ):
        with pytest.raises(InputError, match="among the files of the run"):
            jaxcnn.export(run, name, overwrite=True)
    assert all(file.exists() for file in jaxcnn.export(run, "run/model.jax"))
    assert jaxcnn.load("run").metrics == run.metrics != {}


def test_export_rejects_suffixes_of_other_formats():
    run = fit_one_epoch(LINEAR)
    for name in ("model.tflite", "model.TFLITE", "model.pt", "model.keras", "model.safetensors"):
        with pytest.raises(InputError, match=f"cannot write {Path(name).suffix}"):
            jaxcnn.export(run, name)
    assert not list(Path().glob("model*"))


@pytest.mark.parametrize("name", ["model.jax", "model.onnx"])
def test_static_batch_size_error_includes_the_fix(name):
    class StaticBatchModule(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(x.reshape(len(x), -1))

    with pytest.raises(InputError, match=r"x\.shape\[0\] in place of len"):
        jaxcnn.export(fit_one_epoch(StaticBatchModule()), name)
    assert not list(Path().glob("*model*"))


def test_file_created_during_an_export_is_not_replaced(monkeypatch):
    def create_file_while_exporting(_):
        Path("model.jax").write_text("user data")
        return [b"program", b"description", b"weights"]

    monkeypatch.setattr("jaxcnn.exporting.jax_files.serialize_run", create_file_while_exporting)
    with pytest.raises(InputError, match="already exists"):
        jaxcnn.export(None, "model.jax")
    assert [path.read_text() for path in Path().iterdir()] == ["user data"]
