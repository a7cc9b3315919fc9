"""Data parallelism: every device holds a replica of the weights and an equal shard of each batch."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding


class Placement:
    """A one-axis mesh over `devices`, which default to those of all hosts."""

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        # Each host's devices are adjacent, so that its shard of a batch is one slice.
        self.devices = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
        self._mesh = Mesh(np.array(self.devices), "batch")
        self.replicated_sharding = NamedSharding(self._mesh, PartitionSpec())

    @classmethod
    def local(cls) -> "Placement":
        """Return a placement over this host's devices only."""
        return cls(jax.local_devices())

    def __str__(self) -> str:
        host_count = len({device.process_index for device in self.devices})
        suffix = f" on {host_count} hosts" if host_count > 1 else ""
        return f"{len(self.devices)} x {self.devices[0].device_kind}{suffix}"

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def memory_bytes(self) -> int:
        """One accelerator's memory in bytes; 0 for a CPU."""
        device = next(device for device in self.devices if device.process_index == jax.process_index())
        return (device.memory_stats() or {}).get("bytes_limit", 0)

    def pad_batch_size(self, batch_size: int) -> int:
        """Round `batch_size` up to a multiple of the device count."""
        return -(-batch_size // len(self.devices)) * len(self.devices)

    def get_local_indices(self, batch_size: int) -> np.ndarray:
        """Return the indices in a batch that this host loads. Padding repeats the first examples."""
        rows = np.arange(self.pad_batch_size(batch_size)).reshape(len(self.devices), -1) % batch_size
        return rows[[device.process_index == jax.process_index() for device in self.devices]].ravel()

    def replicate(self, tree: Any) -> Any:
        """Copy a `tree` of host arrays, which must be equal on all hosts, to every device."""
        sharding = self.replicated_sharding
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.array(x)), tree)

    def shard_batch(self, local_shard: Any, batch_size: int, *, axis: int = 0) -> Any:
        """Assemble the hosts' `local_shard` pytrees into global arrays, padded and sharded along `axis`."""
        sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "batch"))

        def assemble_array(x: np.ndarray) -> jax.Array:
            shape = (*x.shape[:axis], self.pad_batch_size(batch_size), *x.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, x, shape)

        return jax.tree.map(assemble_array, local_shard)


def to_host(tree: Any) -> Any:
    """Copy a `tree` of replicated arrays to NumPy. On a CPU, a view would be overwritten after donation."""
    return jax.tree.map(np.array, jax.device_get(tree))


def infer_devices(tree: Any) -> tuple[jax.Device, ...]:
    """Return the devices of a computation whose arrays, `ShapeDtypeStruct`s and shardings are `tree`."""
    shardings = []
    # An uncommitted array moves to the other arguments' devices, so it is sorted last.
    for leaf in sorted(jax.tree.leaves(tree), key=lambda x: isinstance(x, jax.Array) and not x.committed):
        sharding = leaf.sharding if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else leaf
        if isinstance(sharding, Sharding) and not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            shardings.append(sharding)
    largest = max(shardings, key=lambda sharding: sharding.num_devices, default=None)
    return tuple((largest or jax.device_put(0).sharding).device_set)
