"""Tracing with a symbolic batch size."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxcnn.errors import InputError
from jaxcnn.runs import Run


@contextlib.contextmanager
def trace_symbolic_batch(run: Run) -> Iterator[jax.ShapeDtypeStruct]:
    """Yield an abstract batch of images, and raise a tracing error of the block as an InputError."""
    try:
        yield jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *run.preprocessing.shape), np.uint8)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            "This module cannot be exported with a variable batch size. Use x.shape[0] in place of len(x), "
            f"and do not branch on it. JAX reports: {str(error).splitlines()[0]}"
        ) from error
