from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxcnn
from jaxcnn import data
from jaxcnn.analysis import figures, panels
from jaxcnn.analysis.pictures import Panel
from jaxcnn.errors import InputError
from tests.support import run_python

pytestmark = pytest.mark.slow


def extract_svg_text(figure):
    figures.save(figure, "figure.svg")
    return [node.text for node in ElementTree.parse("figure.svg").findall(".//{*}text")]


def test_class_names_are_rendered_literally(run, special_character_dataset):
    scores = jaxcnn.evaluate(run, special_character_dataset)
    for figure in (
        figures.confusion(scores),
        figures.per_class(scores),
        figures.mistakes(run, special_character_dataset.test, scores),
        figures.overlaid_curves(dict.fromkeys(run.classes, run.history)),
    ):
        text = "\n".join(extract_svg_text(figure))
        assert all(name in text for name in ("<b>$\\frac$</b>", "=1+1\\x1b[31m", "_ألف猫"))


def test_figures_match_history_and_scores(run, special_character_dataset):
    scores = jaxcnn.evaluate(run, special_character_dataset)
    lines = {line.get_label(): list(line.get_ydata()) for line in figures.curves(run).axes[1].lines}
    assert lines["training"] == [epoch["accuracy"] for epoch in run.history]
    assert lines["validation"] == [epoch["validation_accuracy"] for epoch in run.history]
    cells = {text.get_position(): int(text.get_text()) for text in figures.confusion(scores).axes[0].texts}
    assert cells == {(x, y): count for (y, x), count in np.ndenumerate(scores.confusion) if count}
    assert len(figures.first_filters(run).axes) == 4
    assert (
        len(figures.feature_maps(run, special_character_dataset.test.images[0], layers=["block1"]).axes)
        == 1 + 4
    )
    assert len(figures.samples(special_character_dataset, jaxcnn.Augment(zoom=0.1), count=3).axes) == 3 * 4


def test_mistakes_rejects_scores_of_another_split(run, special_character_dataset):
    with pytest.raises(InputError, match="do not match"):
        figures.mistakes(
            run, special_character_dataset.train, jaxcnn.evaluate(run, special_character_dataset)
        )


def test_samples_cover_each_class_and_invert_normalization(special_character_dataset):
    samples = panels.build_sample_panels(special_character_dataset.train, "abc", 6)
    assert [panel.caption[0] for panel in samples] == list("aabbcc")
    preprocessing = data.Preprocessing((8, 8, 1), mean=0.4, std=0.2)
    variants = panels.build_augmented_panels(
        samples, lambda key, x: x[:, ::-1], preprocessing, variant_count=2
    )
    np.testing.assert_array_equal(variants[5][1].pixels, samples[5].pixels[::-1])


@pytest.mark.parametrize("name", ["figure.png", "figure.pdf", "figure.svg"])
def test_save_overwrites_only_generated_figures(name):
    for heading in ("first", "second"):
        before = Path(name).read_bytes() if Path(name).exists() else b""
        figures.save(figures.gallery({heading: [Panel(np.zeros((2, 2, 1), np.uint8))]}), name)
        assert Path(name).read_bytes() != before
    Path(name).write_bytes(b"a user's own")
    with pytest.raises(InputError, match="`out`"):
        figures.save(figures.gallery({}), name)
    assert Path(name).read_bytes() == b"a user's own"


@pytest.mark.parametrize(("name", "side"), [("resnet50", 1100), ("vgg16_bn", 224), ("cifar10", 32)])
def test_architecture_labels_do_not_overlap(name, side):
    figure = figures.architecture(jaxcnn.summarize(jaxcnn.models.create(name), (side, side, 3)))
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert len(boxes) > 10
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_submodules_are_attributes_after_importing_jaxcnn():
    program = "import jaxcnn; print(jaxcnn.analysis.filters.relu(-1), jaxcnn.analysis.figures.roc.__name__)"
    assert run_python(program)[0].split() == ["0", "roc"]
