"""Whether the rewrites are enabled. They depend on JAX's internals, which can change in any release."""

import functools
import os

import jax
import jaxlib

from jaxcnn import terminal
from jaxcnn.errors import InputError

TESTED_JAX_VERSIONS = ("0.12.2",)
TESTED_FOR_ACCELERATORS = ("0.11.2", *TESTED_JAX_VERSIONS)  # their rewrites need only jax.extend


def uses_rewrites(*, on_accelerator: bool = False) -> bool:
    """Return whether the CPU (or accelerator) rewrites are enabled, by JAXCNN_REWRITES or JAX's version."""
    if override := os.environ.get("JAXCNN_REWRITES"):
        if override not in ("0", "1"):
            raise InputError(f"JAXCNN_REWRITES must be 0 (disabled) or 1 (enabled); got {override!r}.")
        return override == "1"
    if on_accelerator and jax.__version__ == jaxlib.__version__ in TESTED_FOR_ACCELERATORS:
        return True
    return _is_tested(jax.__version__, jaxlib.__version__)


@functools.cache
def _is_tested(version: str, jaxlib_version: str) -> bool:
    if version == jaxlib_version and version in TESTED_JAX_VERSIONS:
        return True
    scope = " on a CPU" if version == jaxlib_version in TESTED_FOR_ACCELERATORS else ""
    terminal.log_info(
        f"jaxcnn's rewrites are untested with jax {version} and jaxlib {jaxlib_version}, so{scope} it "
        f"uses plain XLA in float32, which is slower. Install jax=={TESTED_JAX_VERSIONS[-1]} to enable them."
    )
    return False
