"""The hold-out depends only on image content, and keeps near-duplicates in one split."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from jaxcnn import data
from jaxcnn.data.splitting import descriptors, holdout, near_duplicates, neighbors
from jaxcnn.runs.run_directory import EXAMPLES, RunDirectory
from jaxcnn.runs.training_digests import TrainingDigests
from tests.data.samples import generate_noise, save_image
from tests.support import generate_stripes
from tests.synthetic_images import (
    AUGMENTATIONS,
    ORIENTATIONS,
    VIDEOS,
    crop_randomly,
    generate_examples,
    generate_natural_image,
    orient_image,
    recompress_image,
    write_examples,
)

pytestmark = pytest.mark.slow


def generate_scene(seed, size=(96, 72)):
    """Return a random image with structure at several scales."""
    layers = (
        Image.fromarray(generate_noise(side, side, 3, seed=[seed, side])).resize(size, Image.BICUBIC)
        for side in (4, 9, 20)
    )
    return Image.fromarray(np.average(list(layers), 0, [3, 2, 1]).astype(np.uint8))


COPIES = {
    "re-saved": partial(recompress_image, quality=40),
    "resized": lambda image: image.resize((50, 50)),
    "mirrored": ImageOps.mirror,
    "flipped": ImageOps.flip,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "cropped": lambda image: image.crop((7, 2, 94, 67)),
    "grey": lambda image: image.convert("L"),
    "recaptured": lambda image: ImageEnhance.Contrast(
        image.rotate(3, Image.BILINEAR, translate=(2, -1))
    ).enhance(0.7),
}


def write_scenes(indices, directory="set", suffix="jpg", size=(96, 72)):
    for index in indices:
        save_image(f"{directory}/{'ab'[index % 2]}/{index}-.{suffix}", generate_scene(index, size))


def get_held_out_names(**options):
    return {Path(name).name for name in data.load("set", quiet=True, **options).validation.names}


@pytest.mark.parametrize("kind", COPIES)
def test_copy_stays_in_split_of_its_original(kind):
    write_scenes(range(40))
    for index in range(40):
        save_image(f"set/{'ab'[index % 2]}/{index}-copy.png", COPIES[kind](generate_scene(index)))
    for seed in range(3):
        names = get_held_out_names(seed=seed)
        assert len(names) == 16 == 2 * len({name.split("-")[0] for name in names})
    assert len({name.split("-")[0] for name in get_held_out_names(near_duplicates=False)}) > 8


def test_large_group_stays_in_one_split():
    images = [
        COPIES["recaptured"](generate_scene(index // 30).rotate(index % 30 / 10)) for index in range(300)
    ]
    dataset = data.load((np.array(images), np.arange(300) // 150))
    originals = {int(re.search(r"\d+", name)[0]) // 30 for name in dataset.validation.names}
    assert (len(originals), len(dataset.validation)) == (2, 60)


def draw_shapes(count):
    """Circles and squares of random sizes and positions, which alignment makes equal within each class."""
    rng, images = np.random.default_rng(0), []
    for index in range(count):
        center, radius = rng.uniform(22, 42, 2), rng.uniform(10, 20)
        generate = ImageDraw.Draw(image := Image.new("L", (64, 64), 30))
        (generate.ellipse, generate.rectangle)[index % 2]([*(center - radius), *(center + radius)], 220)
        images.append(image)
    return np.array(images), np.arange(count) % 2


def draw_parts(count):
    """One part under a fixed camera, shifted slightly each time. Class 1 has a faint defect."""
    rng, image = np.random.default_rng(0), np.asarray(generate_natural_image(0, (70, 70)))
    images = np.array([image[y : y + 64, x : x + 64] for y, x in rng.integers(0, 6, (count, 2))])
    images[1::2, 30:33, 30:33] //= 2
    return images // 2 + generate_noise(count, 64, 64, 3) // 16, np.arange(count) % 2


@pytest.mark.parametrize("count", [18, 300])
@pytest.mark.parametrize(
    "generate", [draw_shapes, draw_parts, generate_stripes, partial(generate_stripes, size=32)]
)
def test_similar_images_do_not_chain_into_one_group(generate, count):
    dataset = data.load(generate(count))
    assert np.unique(dataset.find_groups(dataset.train_before_hold_out), return_counts=True)[1].max() <= max(
        6, count / 20
    )
    assert dataset.count_classes(dataset.validation).all()
    assert abs(len(dataset.validation) - count / 5) <= 6


def score_nearest_neighbor(images, labels, is_held):
    """Whether each held-out image has the label of the training image with the nearest colour histogram."""
    codes = [(np.asarray(image) // 43 @ [36, 6, 1]).ravel() for image in images]
    histograms = np.sqrt([np.bincount(code, minlength=216)[1:] / np.count_nonzero(code) for code in codes])
    nearest = (histograms[is_held] @ histograms[~is_held].T).argmax(axis=1)
    return labels[~is_held][nearest] == labels[is_held]


@pytest.mark.parametrize("kind", [*AUGMENTATIONS, *VIDEOS])
def test_random_labels_score_at_chance_on_the_hold_out_and_on_folds(kind):
    source_count = 24 if kind in VIDEOS else 100
    images, labels, sources = generate_examples(kind, source_count, frame_count=45, size=(64, 48))
    dataset = data.load(write_examples("set", images, labels, sources, "bmp"), size=8, hold_out=0, quiet=True)
    rows = np.argsort([int(Path(name).stem.split("_")[1]) for name in dataset.train.names])
    group_ids = dataset.find_groups(dataset.train)[rows]
    assert len(set(group_ids.tolist())) >= 0.95 * source_count

    folds = holdout.assign_folds(labels, group_ids, 5, seed=0)
    hold_outs = [dataset.select_hold_out(0.2, seed)[rows] for seed in range(5)]
    for masks in ([folds == fold for fold in range(5)], hold_outs):
        assert np.mean([np.isin(sources[mask], sources[~mask]).mean() for mask in masks]) <= 0.02
        accuracy = np.concatenate([score_nearest_neighbor(images, labels, mask) for mask in masks]).mean()
        assert abs(accuracy - 0.5) < 3 * 0.5 / source_count**0.5
    if kind != "plain":  # the learner does exploit a leak
        assert score_nearest_neighbor(images, labels, np.arange(len(labels)) % 5 == 0).mean() > 0.9


@pytest.mark.parametrize("labels_by", ["source", "orientation"])
def test_eight_orientations_of_non_square_image_form_one_group(labels_by):
    for source, orientation in np.ndindex(20, 8):
        image = recompress_image(orient_image(generate_natural_image(source), ORIENTATIONS[orientation]))
        save_image(
            f"set/{source % 2 if labels_by == 'source' else orientation}/{source}-{orientation}.png", image
        )
    dataset = data.load("set", size=8, quiet=True)
    sources = [Path(name).name.split("-")[0] for name in dataset.train_before_hold_out.names]
    group_ids = dataset.find_groups(dataset.train_before_hold_out).tolist()
    assert len(set(group_ids)) == len(set(zip(sources, group_ids, strict=True))) == 20
    assert len(dataset.validation) == 32


@pytest.mark.parametrize("kind", VIDEOS)
def test_one_scene_per_class_gives_no_validation_split_and_a_warning(kind, capsys):
    images, labels, _ = generate_examples(kind, 2, frame_count=150, size=(64, 48))
    dataset = data.load((np.array(images), labels))
    assert dataset.validation is None
    assert len(set(dataset.find_groups(dataset.train).tolist())) == 2
    assert "no class has two independent groups" in " ".join(capsys.readouterr().err.split())


def test_fixed_camera_frames_are_grouped_despite_occlusion():
    rng, frames = np.random.default_rng(0), []
    for source in np.arange(4).repeat(60).tolist():
        frames.append(frame := generate_natural_image(source, (64, 48)))
        frame.paste(generate_natural_image(source + 10, (20, 20)), tuple(rng.integers(0, (44, 28)).tolist()))
    dataset = data.load((np.array(frames), np.arange(240) // 120), hold_out=0)
    group_ids = dataset.find_groups(dataset.train).reshape(4, 60)
    assert (group_ids == group_ids[:, :1]).all()
    assert len(set(group_ids[:, 0].tolist())) == 4


def test_explicit_groups_combine_with_near_duplicates():
    write_scenes(range(20))
    save_image("set/a/2-copy.png", recompress_image(generate_scene(0)))
    dataset = data.load("set", group=r"(\d+)-", hold_out=0)
    group_ids = dict(
        zip(
            (Path(name).stem for name in dataset.train.names), dataset.find_groups(dataset.train), strict=True
        )
    )
    assert group_ids["0-"] == group_ids["2-copy"] == group_ids["2-"]
    assert len(set(group_ids.values())) == 19


def test_flipped_copies_of_tiny_arrays_are_grouped():
    images = generate_noise(100, 8, 8)
    dataset = data.load((np.r_[images, images[:, ::-1] // 2], np.arange(200) % 2), hold_out=0)
    group_ids = dataset.find_groups(dataset.train)
    assert_array_equal(group_ids[:100], group_ids[100:])
    assert len(set(group_ids.tolist())) == 100


@pytest.mark.parametrize(("suffix", "size"), [("jpg", (96, 72)), ("jpg", (520, 390)), ("png", (96, 72))])
def test_hold_out_is_independent_of_preprocessing(suffix, size):
    write_scenes(range(30), suffix=suffix, size=size)
    deferred = data.load("set", size=20, hold_out=0).with_validation(0.2)
    reference = data.load("set", size=64)
    assert deferred.validation.names == reference.validation.names
    for options in ({"size": 160}, {"size": 16, "channels": 1, "resize": "crop", "stream": True}):
        other = data.load("set", **options)
        assert other.validation.names == reference.validation.names
        assert_array_equal(
            other.train.source_images.compute_thumbnails(), reference.train.source_images.compute_thumbnails()
        )


def test_array_hold_out_is_independent_of_size_and_scale():
    images, labels = np.array([generate_scene(index) for index in range(30)]), np.arange(30) % 2
    names = data.load((images, labels)).validation.names
    assert data.load((images / 255, labels), size=12, channels=1).validation.names == names


def test_hold_out_is_independent_of_intensity_range():
    for index in range(30):
        save_image(
            f"set/{index % 2}/{index}.png", np.asarray(generate_scene(index).convert("L"), np.uint16) * 8
        )
    assert get_held_out_names() == get_held_out_names(intensity=(0, 60000))


def test_hold_out_is_stable_under_additions_and_renames():
    write_scenes(range(300))
    before = [get_held_out_names(seed=seed) for seed in range(5)]
    write_scenes(range(300, 330))
    Path("set/a").rename("set/z")
    assert (
        np.mean(
            [len(names & get_held_out_names(seed=seed)) / len(names) for seed, names in enumerate(before)]
        )
        > 0.95
    )


def test_near_duplicates_across_splits_are_reported(capsys):
    write_scenes(range(30), "set/train")
    write_scenes(range(30, 40), "set/test")
    data.load("set")
    assert capsys.readouterr().err == ""
    shutil.copy("set/train/a/0-.jpg", "set/test/a/same.jpg")
    for index, kind in [(2, "mirrored"), (4, "cropped")]:
        save_image(f"set/test/a/{kind}.jpg", COPIES[kind](generate_scene(index)))
    data.load("set")
    assert "2 images of 13 with a near-duplicate" in capsys.readouterr().err
    cases = {
        item.kind: {tuple(Path(name).stem for name in pair) for pair in item.examples}
        for item in data.inspect("set").problems
    }
    assert cases == {"overlap": {("0-", "same")}, "near-duplicates": {("2-", "mirrored"), ("4-", "cropped")}}


def save_training_digests(dataset, earlier=None):
    """Return what a run that trained on `dataset` reads back from its directory."""
    directory = RunDirectory(Path("run"))
    directory.write_arrays(EXAMPLES, (earlier or TrainingDigests()).build_example_arrays(dataset))
    return TrainingDigests.read(directory, dataset.preprocessing)


def test_near_duplicates_of_training_images_are_overlap_for_a_run_and_its_descendants():
    write_scenes(range(40), "first")
    write_scenes(range(40, 60), "second")
    write_scenes(range(60, 100), "other")
    rng = np.random.default_rng(0)
    for index in range(10):
        copy = recompress_image(
            crop_randomly(orient_image(generate_scene(index), ORIENTATIONS[index % 8]), rng)
        )
        save_image(f"other/{'ab'[index % 2]}/{index}-copy.png", copy)
    other = data.load("other", size=12, hold_out=0)
    seen = save_training_digests(data.load("first", size=16, hold_out=0))
    for item in (seen, save_training_digests(data.load("second", size=20, hold_out=0), seen)):
        expected = ["copy" in name for name in other.train.names]
        assert item.find_overlap(other.train, other.preprocessing).tolist() == expected


def test_images_of_a_training_group_are_overlap():
    write_scenes(range(20), "set/train")
    write_scenes(range(20, 24), "set/test")
    save_image("set/test/a/4-later.png", generate_scene(99))
    dataset = data.load("set", group=r"(\d+)-", quiet=True)
    is_seen = save_training_digests(dataset).find_overlap(dataset.test, dataset.preprocessing)
    assert is_seen.tolist() == ["later" in name for name in dataset.test.names]


@pytest.mark.parametrize("generate", [draw_parts, generate_stripes])
def test_similar_images_are_not_overlap(generate):
    images, labels = generate(300)
    dataset = data.load(((images[:200], labels[:200]), (images[200:], labels[200:])), quiet=True)
    assert not save_training_digests(dataset).find_overlap(dataset.test, dataset.preprocessing).any()


def test_small_index_is_exact_in_every_orientation():
    thumbnails = generate_noise(260, 32, 32)
    queries, references = thumbnails[:60], thumbnails[60:]
    oriented = np.array(
        [np.rot90(item, turns, (1, 2)) for item in (references, references[:, ::-1]) for turns in range(4)]
    )
    views, vectors = (
        descriptors.describe_views(queries, 1),
        descriptors.coarsen(descriptors.describe(references)),
    )
    cosines = views[:, 0] @ descriptors.coarsen(descriptors.describe(np.concatenate(oriented))).T

    candidates = neighbors.Index(vectors).search(views, 1)
    assert_array_equal(candidates.references, cosines.argmax(axis=1) % 200)
    matched = descriptors.orient(vectors[candidates.references], candidates.orientations)
    assert_allclose(np.vecdot(views[:, 0], matched), cosines.max(axis=1), atol=1e-4)


def test_large_splits_are_compared_and_the_groups_are_cached(monkeypatch, capsys):
    images, labels = generate_noise(5400, 16, 16), np.arange(5400) % 3
    images[2600:5200] = np.rot90(images[:2600], axes=(1, 2)) // 2
    images[5200:5300] = images[:100, :, ::-1]
    dataset = data.load(((images[:5200], labels[:5200]), (images[5200:], labels[5200:])))
    assert "100 images of 200 with a near-duplicate" in " ".join(capsys.readouterr().err.split())
    group_ids = dataset.find_groups(dataset.train)
    assert_array_equal(group_ids[:2600], group_ids[2600:])
    assert len(set(group_ids.tolist())) == 2600

    monkeypatch.delattr(near_duplicates, "_Matcher")
    assert_array_equal(
        near_duplicates.find_groups([dataset.train.source_images], dataset.train.labels), group_ids
    )
    assert_array_equal(
        save_training_digests(dataset).find_overlap(dataset.test, dataset.preprocessing), np.arange(200) < 100
    )
