"""Short training calls, and readers of the run directories that they write."""

import functools
from pathlib import Path

import flax.linen as nn

import jaxcnn
from tests.support import LINEAR, create_dataset


class SimulatedKill(BaseException):
    """Bypasses `except Exception`, as SIGKILL would."""


class CustomModel(nn.Module):
    num_classes: int = 3

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(2, (3, 3), 2, feature_group_count=2)(nn.Conv(2, (1, 1))(x))
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))


def fit(model=LINEAR, splits=None, **options):
    options = {"report": False, "verbose": False, "epochs": 2} | options
    return jaxcnn.fit(model, splits or create_dataset(), **options)


fit_with_checkpoints = functools.partial(fit, out="run", epochs=4, batch_size=8, checkpoint_epochs=1)


def list_checkpoint_steps(directory="run"):
    return sorted(int(path.name) for path in Path(directory, "checkpoints").iterdir() if path.name.isdigit())


def get_history_without_times(run):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in run.history]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
