"""Label error detection against cleanlab, out-of-distribution detection, and cross-validation time.

    python dev.py --group peers python -m benchmarks.trust labels DATASETS
    python -m benchmarks.trust out-of-distribution DATASETS RUNS
    python -m benchmarks.trust folds DATA

DATASETS and RUNS are those of `benchmarks.small_data`.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

import jaxcnn
from benchmarks import processes
from benchmarks.small_data import list_datasets
from jaxcnn.transfer import FeatureExtractor

CORRUPTED_FRACTION, REVIEWED_FRACTION = 0.05, 0.07

app = typer.Typer()


def rank_with_cleanlab(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Follow cleanlab's tutorial: rank by the label's probability under five-fold logistic regression."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.preprocessing import StandardScaler

    scaled = StandardScaler().fit_transform(features) / np.sqrt(features.shape[1])
    model, folds = LogisticRegression(C=10, max_iter=500), StratifiedKFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(model, scaled, labels, cv=folds, method="predict_proba")
    return np.argsort(get_label_quality_scores(labels, probabilities))


@app.command("labels")
def measure_label_error_recall(datasets_root: Path, seeds: int = 5) -> None:
    """Corrupt some training labels, and print the fraction of them among the top-ranked issues."""
    weights, means = jaxcnn.pretrained("convnext_tiny"), []
    for directory in list_datasets(datasets_root):
        dataset = replace(weights.load_data(directory, quiet=True), test=None)
        split, classes, recalls = dataset.train, len(dataset.classes), []
        features = FeatureExtractor(weights.adapt_to(dataset), dataset).extract_features(split)
        for seed in range(seeds):
            rng, noisy_labels = np.random.default_rng(seed), split.labels.copy()
            corrupted = rng.choice(len(split), round(CORRUPTED_FRACTION * len(split)), replace=False)
            offsets = rng.integers(1, classes, len(corrupted))
            noisy_labels[corrupted] = (noisy_labels[corrupted] + offsets) % classes
            findings = jaxcnn.audit(replace(dataset, train=replace(split, labels=noisy_labels)), weights)
            audit_ranking = [issue.example.row for issue in findings.label_issues]
            rankings = audit_ranking, rank_with_cleanlab(features, noisy_labels)
            review_count = round(REVIEWED_FRACTION * len(split))
            recalls.append([np.isin(corrupted, ranking[:review_count]).mean() for ranking in rankings])
        means.append(np.mean(recalls, axis=0))
        print("{}: audit {:.1%}, cleanlab {:.1%}".format(directory.name, *means[-1]), flush=True)
    print("mean: audit {:.1%}, cleanlab {:.1%}".format(*np.mean(means, axis=0)))


@app.command("out-of-distribution")
def measure_detection_rates(root: Path, runs: Path, preset: str = "standard", sample_size: int = 40) -> None:
    """Print the fraction flagged of a dataset's test images, and of a sample of each other dataset's."""
    splits = {path.name: jaxcnn.data.load(path, quiet=True).splits["test"] for path in list_datasets(root)}
    for name, split in splits.items():
        run = jaxcnn.load(runs / f"{name}-{preset}")
        others = [file for key in splits if key != name for file in splits[key].sample(sample_size).names]
        rates = [np.mean([x.unfamiliar for x in run.predict(files)]) for files in (split.names, others)]
        print("{}: {:.1%} in distribution, {:.1%} out of distribution".format(name, *rates), flush=True)


@app.command("folds")
def measure_cross_validation_time(data: Path, preset: str = "standard", rounds: int = 1) -> None:
    """Time one run and five folds, from a cold cache."""

    def time_training(*flags: object) -> float:
        with tempfile.TemporaryDirectory() as directory:
            flags = "--preset", preset, "--out", f"{directory}/run", *flags
            return processes.time_command("train", data, *flags, JAXCNN_CACHE=f"{directory}/cache")

    timers = time_training, lambda: time_training("--folds", 5)
    single, five_fold = processes.measure_medians(*timers, rounds=rounds)
    print(f"one run {single:.1f} s, five folds {five_fold:.1f} s: {five_fold / single:.2f}x")


if __name__ == "__main__":
    app()
