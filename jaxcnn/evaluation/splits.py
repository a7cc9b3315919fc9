"""Selection of the split on which a run is evaluated."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxcnn import data
from jaxcnn.runs import Run
from jaxcnn.runs.held_out import OUT_OF_FOLD, SPLITS
from jaxcnn.tasks.scores import select_split_metrics

WHOLE_SET = "whole set"


def select_evaluation_split(
    run: Run, dataset: data.Dataset, candidates: Sequence[str] = SPLITS
) -> tuple[str, data.Split]:
    """Return the name and the examples of the first of `candidates` that `dataset` provides.

    Args:
        run: the run to evaluate.
        dataset: data that was read with the run's preprocessing.
        candidates: names from `SPLITS`, by preference. If none is available, the result is `WHOLE_SET` and
            the training split.
    """
    return next(iterate_evaluation_splits(run, dataset, candidates))


def iterate_evaluation_splits(
    run: Run, dataset: data.Dataset, candidates: Sequence[str] = SPLITS
) -> Iterator[tuple[str, data.Split]]:
    """Yield every choice of `select_evaluation_split` by preference, ending with `WHOLE_SET`."""
    for name in candidates:
        if name != "test":  # deferred, because it hashes the training split
            dataset = _restore_hold_out(run, dataset)
        split = _select_out_of_fold(run, dataset.train) if name == OUT_OF_FOLD else dataset.splits.get(name)
        if split:
            yield name, split
    yield WHOLE_SET, dataset.train


def list_scored_splits(run: Run) -> list[str]:
    """Return the splits in `run.metrics` by preference, without a "validation" that aliases "out_of_fold"."""
    existing_splits, metrics = {*run.manifest.splits, OUT_OF_FOLD}, run.metrics
    return [name for name in SPLITS if name in existing_splits and select_split_metrics(metrics, name)]


def match_out_of_fold_rows(run: Run, split: data.Split) -> np.ndarray:
    """Return each example's row in the run's saved out-of-fold predictions, or -1: an array (examples,)."""
    saved_identities = run.held_out[OUT_OF_FOLD].identities
    # Version 0.2 saved the digests of a large split as its identities. Converting them needs the images.
    identities = np.where(np.isin(split.digests, saved_identities), split.digests, split.identities)
    row_by_identity = {identity: row for row, identity in enumerate(saved_identities.tolist())}
    return np.array([row_by_identity.get(identity, -1) for identity in identities.tolist()])


def _restore_hold_out(run: Run, dataset: data.Dataset) -> data.Dataset:
    """Restore the run's hold-out, or undo that of `data.load` if the run has out-of-fold predictions."""
    if "validation" not in run.manifest.splits:
        return dataset.without_hold_out() if OUT_OF_FOLD in run.held_out else dataset
    if dataset.validation is None and np.isin(run.read_digests("validation"), dataset.train.digests).all():
        return run.restore_validation_split(dataset)
    return dataset


def _select_out_of_fold(run: Run, split: data.Split) -> data.Split | None:
    """Return `split` without the run's training images that have no out-of-fold prediction.

    Return None unless `split` is the run's training data: they share over half of the smaller of the two.
    """
    if not split or OUT_OF_FOLD not in run.held_out:
        return None
    has_prediction = match_out_of_fold_rows(run, split) >= 0
    is_excluded = ~has_prediction & np.isin(split.digests, run.read_digests("train"))
    shared_count = np.count_nonzero(has_prediction | is_excluded)
    min_size = min(len(split), run.manifest.splits["train"]["examples"])
    if not has_prediction.any() or 2 * shared_count <= min_size:
        return None
    return split.take(~is_excluded) if is_excluded.any() else split
