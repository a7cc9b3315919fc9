"""Select the probability threshold at which a class meets a recall or precision target on new images.

The threshold that just meets a target on a sample falls short on new images, so each rule has a margin.
"""

import math

import numpy as np

from jaxcnn.errors import InputError
from jaxcnn.tasks.curves import ThresholdCurve
from jaxcnn.tasks.intervals import count_effective_groups
from jaxcnn.tasks.scores import Scores

_TOLERANCE = 1e-9
_PRECISION_SIGNIFICANCE = 0.1  # of a one-sided binomial test
_SAMPLE_MULTIPLIERS = np.geomspace(1, 1000, 73)


def select_recall_threshold(scores: Scores, label: int, target: float) -> float:
    """The threshold of class index `label` with an expected recall of at least `target`, in (0, 1).

    It adds one group of false negatives to the sample, as in conformal risk control (Angelopoulos, 2022).
    """
    curve, is_positive = scores.compute_curve(label), scores.get_target_mask(label)
    group_count = count_effective_groups(scores.group_ids[is_positive])
    is_sufficient = curve.recall * group_count / (group_count + 1) >= target - _TOLERANCE
    if not is_sufficient.any():
        lower_bound, _ = scores.compute_rate_interval(is_positive, is_positive)
        required_count = math.ceil(target / (1 - target) - _TOLERANCE)
        max_target = math.floor(100 * group_count / (group_count + 1)) / 100
        raise InputError(
            f"`recall={target:g}` needs at least {required_count:,} independent images or groups of "
            f"{_describe_sample(scores, label)} With no false negatives, the 95% interval would be "
            f"{lower_bound:.0%} to 100%. Add images, or pass `recall={max_target:g}` or less."
        )
    return _compute_midpoint(curve, int(is_sufficient.argmax()))


def select_precision_threshold(scores: Scores, label: int, target: float) -> float:
    """The threshold of class index `label` with an expected precision of at least `target`, in (0, 1).

    It has the highest recall of those whose precision is significantly above `target`. Counts are in units of
    groups, whose images are taken to be fully correlated.
    """
    from scipy.special import betainc  # slow to import

    curve, is_positive = scores.compute_curve(label), scores.get_target_mask(label)
    group_size = max(
        mask.sum() / count_effective_groups(scores.group_ids[mask]) for mask in (is_positive, ~is_positive)
    )
    true_positives = curve.recall * is_positive.sum() / group_size
    false_positives = curve.false_positive_rate * (~is_positive).sum() / group_size

    def find_candidates(multiplier: float) -> np.ndarray:
        """A mask of the thresholds that would meet `target` if every count were `multiplier` times larger."""
        successes, failures = multiplier * true_positives, multiplier * false_positives + 1
        return betainc(successes, failures, target) <= _PRECISION_SIGNIFICANCE

    if (is_candidate := find_candidates(1)).any():
        return _compute_midpoint(curve, int(np.argmax(curve.recall * is_candidate)))
    multiplier = next((x for x in _SAMPLE_MULTIPLIERS if find_candidates(x).any()), None)
    if multiplier is None:
        raise InputError(
            f"No threshold gives {scores.classes[label]} `precision={target:g}` on the {scores.split} "
            f"images. The maximum is {curve.precision.max():.1%}."
        )
    required_count = math.ceil(multiplier * count_effective_groups(scores.group_ids[is_positive]))
    raise InputError(
        f"With this model, `precision={target:g}` needs about {required_count:,} independent images or "
        f"groups of {_describe_sample(scores, label)} Add images, or pass a lower `precision`."
    )


def _describe_sample(scores: Scores, label: int) -> str:
    groups = scores.group_ids[scores.get_target_mask(label)]
    return (
        f"{scores.classes[label]}. Its {len(groups):,} {scores.split} images count as "
        f"{round(count_effective_groups(groups), 1):g}."
    )


def _compute_midpoint(curve: ThresholdCurve, index: int) -> float:
    """The midpoint above the first false positive after `index`: recall up to there costs no precision."""
    index = int(np.flatnonzero(curve.false_positive_rate == curve.false_positive_rate[index])[-1])
    return float(np.append(np.exp(curve.thresholds.astype(np.float64)), 0)[index : index + 2].mean())
