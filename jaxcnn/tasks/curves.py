"""Precision-recall and ROC curves of one class against the rest."""

from typing import NamedTuple, Self

import numpy as np


class ThresholdCurve(NamedTuple):
    """Arrays (thresholds,): the rates of predicting a class from each distinct score up, highest first."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    false_positive_rate: np.ndarray

    @classmethod
    def from_scores(cls, is_positive: np.ndarray, scores: np.ndarray) -> Self:
        order = np.argsort(-scores)
        tie_ends = np.flatnonzero(np.append(scores[order[1:]] != scores[order[:-1]], True))
        true_positives = np.cumsum(is_positive[order], dtype=np.int64)[tie_ends]
        false_positives = tie_ends + 1 - true_positives
        precision = true_positives / (tie_ends + 1)
        recall, false_positive_rate = (x / np.maximum(x[-1], 1) for x in (true_positives, false_positives))
        return cls(scores[order[tie_ends]], precision, recall, false_positive_rate)

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    @property
    def roc_auc(self) -> float:
        """NaN unless there are both positive and negative examples."""
        if not (self.recall[-1] and self.false_positive_rate[-1]):
            return np.nan
        return float(np.trapezoid(np.r_[0, self.recall], np.r_[0, self.false_positive_rate]))
