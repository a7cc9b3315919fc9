"""A run in a `gs://` bucket, against an emulator on loopback. Needs the `buckets` group."""

import pytest

from tests.support import find_free_port, run_python

emulator = pytest.importorskip("gcp_storage_emulator.server")


def test_bucket_run_is_saved_resumed_loaded_and_overwritten():
    address = f"127.0.0.1:{(port := find_free_port())}"
    server = emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    # Three clients are involved. None may look for Google's servers, or for credentials.
    emulator_environment = {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_APPLICATION_CREDENTIALS": "no-such-file.json",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulated",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "true",
        "NO_GCE_CHECK": "true",
    } | dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address)
    program = """
        import os, chex, jaxcnn, pytest
        from tests.training.test_resume import fit
        out = "gs://bucket/runs/one"
        with pytest.raises(ZeroDivisionError):
            fit(out=out, on_epoch=lambda run: 1 / (2 - len(run.history)) < 0)
        with pytest.raises(jaxcnn.JaxcnnError, match="already holds a run"):
            fit(out=out)
        assert fit(out=out, resume=True).metrics["resumed_from_step"] == 14
        assert not os.listdir()
        chex.assert_trees_all_equal(jaxcnn.load(out).variables, fit(out="local").variables)
        fit(out=out, overwrite=True, epochs=1)
        assert len(jaxcnn.load(out).history) == 1
    """
    server.start()
    try:
        run_python(program, **emulator_environment)
    finally:
        server.stop()
