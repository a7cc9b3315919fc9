"""A training image never counts as held out, whatever its preprocessing."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxcnn
from jaxcnn import data, show_result
from tests.data.samples import save_image
from tests.runs.test_format import RELEASED
from tests.support import generate_stripes, write_directory
from tests.training.helpers import fit

pytestmark = pytest.mark.slow

SIZE_INDEPENDENT_MODEL = jaxcnn.models.FastNet(3, (4,))


def fit_probe(source, weights, **options):
    return jaxcnn.fine_tune(source, weights, frozen=True, report=False, **options)


def assert_validates_on_new_images(run, dataset, trained_on):
    """`dataset` holds out some images that were trained on. The run must hold out the others instead."""
    assert set(dataset.validation.names) & set(trained_on)
    split = dataset.train_before_hold_out
    validated = np.array(split.names)[np.isin(split.digests, run.read_digests("validation"))]
    assert set(validated) == set(split.names) - set(trained_on)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("image_directory"), 90, size=12)


@pytest.fixture(scope="module")
def base_run(image_directory, tmp_path_factory):
    return fit(
        SIZE_INDEPENDENT_MODEL,
        data.load(image_directory, size=8),
        epochs=1,
        out=tmp_path_factory.mktemp("base_run"),
    )


@pytest.mark.parametrize(
    "data_options", [{"size": 10}, {"size": (8, 6), "resize": "crop"}, {"size": (8, 10), "resize": "pad"}]
)
def test_trained_images_are_recognized_after_different_preprocessing(image_directory, base_run, data_options):
    dataset = data.load(image_directory, seed=1, **data_options)
    assert_validates_on_new_images(
        fit_probe(dataset, base_run), dataset, data.load(image_directory, size=8).train.names
    )


def test_trained_images_are_recognized_as_arrays(image_directory, base_run):
    images, labels = generate_stripes(90, size=12)
    dataset = data.load((images / 255, labels), size=10, seed=1)
    rows = [Path(name).stem for name in data.load(image_directory, size=8).train.names]
    assert_validates_on_new_images(fit_probe(dataset, base_run), dataset, [f"images[{row}]" for row in rows])


def test_trained_images_of_a_format_1_run_are_recognized():
    directory = write_directory("stripes", 60, size=12)
    dataset = data.load(directory, size=10)
    small = data.load(directory, size=8, hold_out=0).train
    trained_on = small.take(
        np.isin(small.digests, jaxcnn.load(RELEASED / "preset").read_digests("train"))
    ).names
    assert_validates_on_new_images(fit_probe(dataset, RELEASED / "preset"), dataset, trained_on)


def test_explicit_validation_split_excludes_trained_images(image_directory, base_run):
    run = fit_probe(
        {"train": generate_stripes(30, seed=1, size=12), "validation": generate_stripes(90, size=12)},
        base_run,
    )
    assert set(run.read_digests("validation")) == set(base_run.read_digests("validation"))


def test_resume_keeps_a_reselected_hold_out(image_directory, base_run):
    first = fit_probe(data.load(image_directory, size=10, seed=1), base_run, out="run")
    resumed = fit_probe(data.load(image_directory, size=10, seed=1), base_run, out="run", resume=True)
    assert resumed.manifest.splits == first.manifest.splits


def test_training_digests_include_those_of_ancestor_runs(image_directory, base_run):
    intermediate_run = fit_probe(write_directory("others", 30, seed=1, size=12), base_run, size=10)
    assert jaxcnn.evaluate(jaxcnn.load(intermediate_run.path), image_directory).overlap == 72
    dataset = data.load(image_directory, size=9, seed=1)
    assert_validates_on_new_images(
        fit_probe(dataset, intermediate_run.path), dataset, data.load(image_directory, size=8).train.names
    )


def write_16_bit_images(directory, factor):
    for index, (image, label) in enumerate(zip(*generate_stripes(60), strict=True)):
        save_image(f"{directory}/{label}/{index}.png", image[..., 0].astype(np.uint16) * factor)


def test_intensity_range_is_inherited_if_it_covers_the_data():
    write_16_bit_images("scans", 12)
    base_run = fit(SIZE_INDEPENDENT_MODEL, data.load("scans"), epochs=1)
    save_image("scans/0/brighter.png", np.full((8, 8), 4095, np.uint16))
    run = fit_probe("scans", base_run)
    assert run.preprocessing.intensity == base_run.preprocessing.intensity == (0, 3060)
    assert not np.isin(run.read_digests("validation"), base_run.read_digests("train")).any()

    write_16_bit_images("full range", 257)
    assert fit_probe("full range", base_run).preprocessing.intensity == (0, 65535)


def test_overlap_and_accuracy_without_it_are_reported(capsys):
    (images, labels), (new, new_label) = generate_stripes(57), generate_stripes(1, seed=9)
    test = np.concatenate([images, new]), np.append(labels, new_label + 1)  # the new one is labelled wrongly
    dataset = data.load({"train": (images, labels), "test": test}, quiet=True)
    run = fit(splits=dataset, epochs=20, learning_rate=0.02, out="run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["test_accuracy"] == 57 / 58
    assert (metrics["test_overlap"], metrics["test_accuracy_without_overlap"]) == (57, 0)
    scores = jaxcnn.evaluate(run, dataset).to_json()
    assert (scores["overlap"], scores["accuracy_without_overlap"]) == (57, 0)

    warning = (
        "trained on 57 of these 58 images or near-duplicates of them, which inflates its scores. "
        "On the other 1, its accuracy is 0.00%"
    )
    show_result(run)
    assert warning in capsys.readouterr().out
    assert any(warning in caveat for caveat in jaxcnn.compare(["run"]).caveats)
    for source in (None, dataset):
        assert warning in Path(jaxcnn.write_report(run, source)).read_text("utf-8")
