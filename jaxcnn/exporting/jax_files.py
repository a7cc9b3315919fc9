"""The files of a JAX export: the serialized program, its metadata and its weights."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from jaxcnn.exporting.description import describe_run
from jaxcnn.exporting.tracing import trace_symbolic_batch
from jaxcnn.runs import Run

SUFFIXES = "", ".json", ".safetensors"
_PLATFORMS = "cpu", "cuda", "tpu"


def serialize_run(run: Run) -> list[bytes]:
    """Return the content of each file, in the order of SUFFIXES."""
    description = json.dumps(describe_run(run), indent=1).encode() + b"\n"
    return [_serialize_program(run), description, _serialize_weights(run)]


def is_description(file: Path) -> bool:
    return file.is_file() and b'"resize_means"' in file.read_bytes()


def _serialize_program(run: Run) -> bytes:
    @jax.jit
    @jax.default_matmul_precision("float32")  # or a GPU or TPU would round more than `predict` does
    def probabilities(images: jax.Array) -> jax.Array:
        return jnp.exp(run.predictor(run.members, images))

    with trace_symbolic_batch(run) as images:
        return bytes(jax.export.export(probabilities, platforms=_PLATFORMS)(images).serialize())


def _serialize_weights(run: Run) -> bytes:
    tree = dict(zip(run.manifest.members, run.ensemble, strict=True)) if run.ensemble else run.variables
    arrays = traverse_util.flatten_dict(tree, sep="/")
    # safetensors ignores strides, so a transposed view must be copied.
    return safetensors.numpy.save({name: np.array(array, order="C") for name, array in arrays.items()})
