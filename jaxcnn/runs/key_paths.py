"""Converts a pytree to and from nested dicts named by key path, which orbax restores without a template."""

from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxcnn.errors import InputError
from jaxcnn.runs import migrations


def to_dicts(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` as nested dicts, without empty arrays, which orbax rejects."""
    return traverse_util.unflatten_dict(
        {path: leaf for path, leaf in _flatten_tree(tree).items() if leaf.size}
    )


def from_dicts(template: Any, dicts: dict[str, Any]) -> Any:
    """Return the arrays of `dicts` with the structure, shapes and dtypes of the pytree `template`."""
    expected = _flatten_tree(template)
    saved = migrations.migrate_numbered_leaves(traverse_util.flatten_dict(dicts), list(expected))
    shapes = {path: leaf.shape for path, leaf in expected.items() if leaf.size}
    for path in shapes | saved:
        saved_shape = np.shape(saved[path]) if path in saved else "nothing"
        if saved_shape != (expected_shape := shapes.get(path, "nothing")):
            raise InputError(
                "Cannot resume: the model's or the optimizer's arrays differ from the saved ones. "
                f"For {'/'.join(path)} the checkpoint has {saved_shape}, and the run needs {expected_shape}."
            )
    leaves = (np.asarray(saved.get(path, ()), x.dtype).reshape(x.shape) for path, x in expected.items())
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _flatten_tree(tree: Any) -> dict[tuple[str, ...], Any]:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
