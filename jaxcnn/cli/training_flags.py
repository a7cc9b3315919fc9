"""The flags of `jaxcnn train` and of the experiments. Most are the fields of a dataclass."""

import functools
from typing import Any

import jaxcnn
from jaxcnn import terminal
from jaxcnn.augment import Augment
from jaxcnn.cli.flags import Command, build_flags, define_flag, define_number_list_flag, flag_group
from jaxcnn.config import Recipe, RunOptions

_RECIPE_FLAGS = build_flags(Recipe)
_RUN_FLAGS = build_flags(RunOptions, show_defaults=True)
_AUGMENTATION_FLAGS = {
    "augment": define_flag(bool, "Random shifts and flips. Default: set by the preset; off for --model."),
    "mirror": define_flag(bool, "Whether a horizontal flip preserves the class. Default: measured."),
    **build_flags(Augment),
}
_PRESET_FLAGS = {
    "preset": define_flag(str, "Compute budget. Default: standard.", metavar="quick|standard|best"),
    "widths": define_number_list_flag(int, "Filters in each block of the fast model.", "32,64,128"),
    "stem_stride": define_flag(int, "Stride of the fast model's first layer."),
}

with_preset_options = flag_group("preset_options", _PRESET_FLAGS)
with_training_options = flag_group("training_options", _RUN_FLAGS | _RECIPE_FLAGS | _AUGMENTATION_FLAGS)
with_run_options = flag_group(
    "run_options", _RUN_FLAGS | {name: _RECIPE_FLAGS[name] for name in ("seed", "seeds", "precision")}
)

_with_host_flags = flag_group(
    "host_options",
    {
        "distributed": define_flag(bool, "Multi-host training on Cloud TPU or Slurm.", "--distributed"),
        "coordinator": define_flag(str, "On other clusters: the address of host 0.", metavar="HOST:PORT"),
        "num_hosts": define_flag(int, "Number of hosts."),
        "host_id": define_flag(int, "This host's index, from 0."),
    },
)


def with_host_options(command: Command) -> Command:
    """Add the multi-host flags. Before `command`, connect the hosts and enable the compilation cache."""

    @functools.wraps(command)
    def wrapper(*args: Any, host_options: dict[str, Any], **kwargs: Any) -> None:
        if host_options:
            from jaxcnn.backend import distributed

            host_options.pop("distributed", None)
            distributed.connect(**host_options)
            terminal.stdout.quiet = not distributed.is_primary()
        jaxcnn.cache_programs()
        command(*args, **kwargs)

    return _with_host_flags(wrapper)
