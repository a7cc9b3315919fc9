import pytest

from tests.support import start_python, wait_for_exit

pytestmark = pytest.mark.slow


def test_accelerator_benchmark_runs_without_tfds_or_grain():
    script = (
        "import runpy, sys; sys.modules.update(tensorflow_datasets=None, grain=None); "
        "runpy.run_module('benchmarks.accelerator', run_name='__main__', alter_sys=True)"
    )
    stdout, _ = wait_for_exit(start_python("-c", script, "--small"))
    assert stdout.count("passed") == 3
    assert "images per second" in stdout
