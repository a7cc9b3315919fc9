"""Cluster detection with mocks. `tests/training/test_processes.py` runs real processes."""

import jax
import pytest

import jaxcnn
from jaxcnn.errors import InputError
from tests.support import LINEAR, create_dataset


@pytest.mark.parametrize(
    ("visible", "tasks", "local_rank", "extra_variables", "expected"),
    [
        ("0,1,2,3", "1(x2)", 0, {}, [0, 1, 2, 3]),
        ("0,1,2,3", "4(x2)", 2, {}, [2]),
        ("0,1,2,3", "4,2", 1, {}, [2, 3]),
        ("3", "4(x2)", 3, {}, [0]),
        ("0,1", "2(x2)", 1, {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("2,3", "2(x2)", 1, {"SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ("", "2(x2)", 1, {}, None),
        ("0,1", "2(x2)", 1, {"JAX_LOCAL_DEVICE_IDS": "0"}, None),
    ],
)
def test_slurm_assigns_each_gpu_to_one_task(
    monkeypatch, visible, tasks, local_rank, extra_variables, expected
):
    slurm = {"SLURM_NODEID": "1", "SLURM_LOCALID": str(local_rank), "SLURM_STEP_TASKS_PER_NODE": tasks}
    for name, value in (slurm | extra_variables | {"CUDA_VISIBLE_DEVICES": visible}).items():
        monkeypatch.setenv(name, value)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: calls.append(arguments))
    jaxcnn.connect()
    assert calls == [{"local_device_ids": expected}]


def test_unconnected_pod_is_rejected_before_any_io(monkeypatch, tmp_path):
    dataset = create_dataset()
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(InputError, match=r"one of 4 hosts.*`distributed=True`"):
        jaxcnn.train("no such directory")
    with pytest.raises(InputError, match="one of 4 hosts"):
        jaxcnn.fit(LINEAR, dataset)
    assert not list(tmp_path.iterdir())
