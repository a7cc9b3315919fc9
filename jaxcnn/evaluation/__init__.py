"""Scoring finished runs: evaluation splits, thresholds and comparisons."""
