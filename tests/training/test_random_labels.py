"""With random labels, no reported score may exceed chance by more than its sampling error."""

import numpy as np
import pytest
from scipy.stats import binom

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from jaxcnn.models import ConvNet, Dense
from tests.support import create_random_weights
from tests.synthetic_images import generate_examples, recompress_image, write_examples

pytestmark = pytest.mark.slow

MEMORIZER = ConvNet(2, dense=(Dense(48),))
OPTIONS = {"report": False, "verbose": False}
MEMORIZE = {"epochs": 30, "batch_size": 32, "learning_rate": 0.002, **OPTIONS}


def assert_at_chance(scores, get_source_id):
    """The bound is the 99.5th percentile for the true number of independent sources."""
    source_count = len({get_source_id(name) for name in scores.names})
    assert scores.accuracy <= binom.ppf(0.995, source_count, 0.5) / source_count
    assert scores.accuracy_interval[0] <= 0.5


def get_source(name):
    return name.rpartition("source")[2].partition("_")[0]


@pytest.mark.parametrize(
    ("kind", "source_count"),
    [
        ("plain", 80),
        ("flipped", 60),
        ("rotated", 60),
        ("cropped", 80),
        ("panning_video", 24),
        ("static_video", 24),
    ],
)
def test_linear_probe_and_training_from_scratch_score_at_chance(kind, source_count):
    directory = write_examples("images", *generate_examples(kind, source_count, frame_count=45))
    probe = jaxcnn.fine_tune(directory, create_random_weights(), **OPTIONS)
    assert_at_chance(scores := jaxcnn.evaluate(probe, directory), get_source)
    assert probe.metrics["validation_accuracy"] == scores.accuracy

    dataset = data.load(directory, size=8, hold_out=0.4, quiet=True)
    run = jaxcnn.fit(MEMORIZER, dataset, **MEMORIZE | {"epochs": 3 if "video" in kind else 30})
    assert_at_chance(jaxcnn.evaluate(run, dataset), get_source)
    assert not set(map(get_source, dataset.validation.names)) & set(map(get_source, dataset.train.names))


def test_six_scenes_are_reported_as_too_few_groups(capsys):
    directory = write_examples("images", *generate_examples("static_video", 6))
    jaxcnn.show_result(jaxcnn.fine_tune(directory, create_random_weights(), **OPTIONS))
    assert "Too few independent groups to score: these 360 images form 6 groups" in capsys.readouterr().out


def load_arrays(images, labels, **splits):
    return data.load({"train": (np.array(images), labels), **splits}, size=16, hold_out=0, quiet=True)


def test_recompressed_training_images_count_as_test_overlap():
    images, labels, _ = generate_examples("plain", 80)
    test_images = np.array([*map(recompress_image, images[:20]), *images[60:]])
    test = test_images, np.r_[labels[:20], labels[60:]]
    run = jaxcnn.fit(MEMORIZER, load_arrays(images[:60], labels[:60], test=test), epochs=1, **OPTIONS)
    assert run.held_out["test"].scores.seen.tolist() == [True] * 20 + [False] * 20
    assert run.metrics["test_overlap"] == 20


@pytest.mark.parametrize("arguments", [{}, {"folds": 3}, {"folds": 3, "epochs": 1}], ids=str)
def test_only_images_unseen_by_the_base_run_are_scored(arguments):
    images, labels, _ = generate_examples("plain", 120)
    base_run = jaxcnn.fit(MEMORIZER, load_arrays(images[:80], labels[:80]), **MEMORIZE | {"epochs": 100})
    assert base_run.history[-1]["accuracy"] > 0.9
    dataset = load_arrays(images, labels)
    held_out = jaxcnn.fine_tune(dataset, base_run, **arguments, **OPTIONS).held_out["out_of_fold"]
    assert held_out.identities.tolist() == dataset.train.source_images.identities[80:].tolist()
    assert held_out.scores.accuracy_interval[0] <= 0.5
    assert held_out.scores.loss < 0.9  # calibrated on the memorized images, it would be overconfident
    with pytest.raises(InputError, match="did not train on, and there are 0"):
        jaxcnn.fine_tune(load_arrays(images[:80], labels[:80]), base_run, folds=3, **OPTIONS)


def test_linear_probe_inherits_only_the_training_digests_of_its_backbone(capsys):
    images, labels, _ = generate_examples("plain", 60)
    trained = jaxcnn.fit(MEMORIZER, load_arrays(images[:20], labels[:20]), epochs=1, **OPTIONS)
    dataset = load_arrays(images, labels)
    probe = jaxcnn.fine_tune(dataset, trained, **OPTIONS)
    assert jaxcnn.fine_tune(dataset, probe, **OPTIONS).held_out["out_of_fold"].scores.examples == 40

    probe = jaxcnn.fine_tune((np.array(images), labels), create_random_weights(), **OPTIONS)
    capsys.readouterr()
    splits = {"train": (np.array(images[:30]), labels[:30]), "test": (np.array(images[30:]), labels[30:])}
    assert jaxcnn.fine_tune(splits, probe, **OPTIONS).metrics["test_overlap"] == 0
    assert "Warning" not in capsys.readouterr().err
