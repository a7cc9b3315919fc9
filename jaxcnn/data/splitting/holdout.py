"""Select a stratified, grouped validation split or cross-validation folds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from jaxcnn.data.labels import list_label_pairs
from jaxcnn.errors import InputError


def select_hold_out(
    labels: np.ndarray,
    identities: np.ndarray,
    groups: np.ndarray | None,
    fraction: float,
    seed: int,
    avoid: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask (N,) that holds out `fraction` of each class, as nearly as whole groups allow.

    Groups are ordered by a hash of their ID and `seed`, so adding or reordering examples does not reorder
    them. Every class keeps a training example. No group with an example in the mask `avoid` is held out.
    """
    if not 0 < fraction < 1:
        raise InputError(f"`hold_out` must be between 0 and 1, not {fraction}.")
    if seed < 0:
        raise InputError(f"`seed` must be non-negative, not {seed}.")
    group_indices, members, totals = _index_groups(labels, merge_groups(identities, groups), seed)
    held, chosen = Counter[int](), set[int]()
    queue = sorted(members.keys() - (() if avoid is None else group_indices[avoid].tolist()))
    if labels.ndim == 2:  # frequent labels can be balanced after rare ones, but not the reverse
        queue.sort(key=lambda group: min(map(totals.__getitem__, members[group])))

    def try_hold_out(group: int, should_hold_out: Callable[[list[tuple[int, int]]], bool]) -> None:
        own_labels = members[group]
        counts = [(own_labels[0], 1)] if len(own_labels) == 1 else list(Counter(own_labels).items())
        deciding = [min(counts, key=lambda pair: totals[pair[0]])] if labels.ndim == 2 else counts
        if should_hold_out(deciding) and all(held[label] + count < totals[label] for label, count in counts):
            held.update(own_labels)
            chosen.add(group)

    def compute_gains(counts: list[tuple[int, int]]) -> list[float]:
        """Return the decrease in each class's squared distance from its target count."""
        return [count * (2 * (fraction * totals[label] - held[label]) - count) for label, count in counts]

    for group in queue:
        try_hold_out(group, lambda counts: min(compute_gains(counts)) > 0)
    queue = [group for group in queue if group not in chosen]
    for group in filter(lambda group: len(members[group]) > 1, queue):
        try_hold_out(group, lambda counts: sum(compute_gains(counts)) > 0)
    if len(held) < np.count_nonzero(totals):  # a small class still holds out its smallest group
        for group in sorted(queue, key=lambda group: len(members[group])):
            try_hold_out(group, lambda counts: any(not held[label] for label, _ in counts))
    return np.isin(group_indices, list(chosen))


def assign_folds(labels: np.ndarray, keys: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each example's fold (N,), from 0 to `count - 1`: stratified, with equal `keys` together."""
    group_indices, members, totals = _index_groups(labels, keys, seed)
    if len(members) < count:
        raise InputError(
            f"{count} folds need as many distinct images or groups, and there are {len(members)}."
        )
    fold_counts = [Counter[int]() for _ in range(count)]
    sizes, folds = [0] * count, np.empty(len(members), int)
    # Large groups and rare classes go first, so that later groups can balance them.
    weights = {group: sum(1 / totals[label] for label in members[group]) for group in members}
    for group in sorted(members, key=lambda group: (-weights[group], group)):
        loads = (sum(counts[label] / totals[label] for label in members[group]) for counts in fold_counts)
        folds[group] = fold = min(zip(loads, sizes, range(count), strict=True))[2]
        fold_counts[fold].update(members[group])
        sizes[fold] += len(members[group])
    return folds[group_indices]


def merge_groups(identities: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return a uint64 group ID (N,), equal for examples that share one of `identities` or `groups`."""
    return identities.astype(np.uint64) if groups is None else _compute_group_ids(identities, groups)


def hash_group_names(names: np.ndarray) -> np.ndarray:
    """Return a uint64 for each of `names` (N,) that depends on its text alone."""
    hashes = (hashlib.sha256(str(name).encode(errors="replace")).digest()[:8] for name in names.tolist())
    return np.frombuffer(b"".join(hashes), "<u8")


def _index_groups(
    labels: np.ndarray, keys: np.ndarray, seed: int
) -> tuple[np.ndarray, dict[int, list[int]], list[int]]:
    """Return each example's group index in hash order, each group's labels, and each class's count."""
    hashes = _mix_bits(keys ^ _mix_bits(np.array([seed % 2**64], np.uint64)))
    group_indices = np.unique(hashes, return_inverse=True)[1]
    members: dict[int, list[int]] = defaultdict(list)
    if labels.ndim == 2:  # having no label is a class here
        labels = np.c_[labels, ~labels.any(axis=1)]
    examples, classes = list_label_pairs(labels)
    for group, label in zip(group_indices[examples].tolist(), classes.tolist(), strict=True):
        members[group].append(label)
    return group_indices, members, np.bincount(classes).tolist()


def _mix_bits(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, a bijection on uint64."""
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys


def _compute_group_ids(identities: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a hash of each example's group. Groups that share an image get their minimum hash."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, group_nodes = np.unique(groups, return_inverse=True)
    image_nodes = len(names) + np.unique(identities, return_inverse=True)[1]
    node_count = len(names) + len(groups)
    graph = coo_array((np.ones(len(groups)), (group_nodes, image_nodes)), shape=(node_count, node_count))
    count, components = connected_components(graph, directed=False)
    keys = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(keys, components[: len(names)], hash_group_names(names))
    return keys[components[group_nodes]]
