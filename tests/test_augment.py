import re

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage, stats

from jaxcnn.augment import Augment, augment_and_normalize, boxes, color, mixing
from jaxcnn.augment.geometry import sample_transforms, warp_images
from jaxcnn.errors import InputError

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
ALL_GEOMETRIC = Augment(40, 0.2, 0.3, shear=25, zoom=0.3, horizontal_flip=True, vertical_flip=True)


def warp_bilinear(images, transforms, crops=None):
    return warp_images(images, transforms, crops, nearest=False, is_separable=False)


def generate_warped_images(shape):
    images = np.random.default_rng(0).random(shape, np.float32)
    transforms = sample_transforms(ALL_GEOMETRIC, KEY, shape)
    results = jax.jit(warp_bilinear)(images, transforms)
    for index, (image, result) in enumerate(zip(images, results, strict=True)):
        yield image, jax.tree.map(lambda values, index=index: values[index].item(), transforms), result


@pytest.mark.parametrize("shape", [(8, 12, 12, 3), (8, 7, 15, 1)])
def test_warp_equals_scipy(shape):
    for image, transform, result in generate_warped_images(shape):
        angle, shear = np.deg2rad([transform.rotation, transform.shear])
        rotation = np.array(
            [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        )  # on (row, column)
        matrix = (
            rotation
            @ [[np.cos(shear), 0], [-np.sin(shear), 1]]
            @ np.diag([transform.zoom_rows, transform.zoom_columns])
        )
        center = (np.array(image.shape[:2]) - 1) / 2
        offset = center - matrix @ center + rotation @ [transform.shift_rows, transform.shift_columns]
        planes = [
            ndimage.affine_transform(p, matrix, offset, order=1, mode="nearest")
            for p in image.transpose(2, 0, 1)
        ]
        expected = np.stack(planes, -1)[
            :: -1 if transform.flip_rows else 1, :: -1 if transform.flip_columns else 1
        ]
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_warp_equals_keras():
    generator = pytest.importorskip("tensorflow").keras.preprocessing.image.ImageDataGenerator()
    for image, transform, result in generate_warped_images((8, 12, 12, 3)):
        names = ("theta", "ty", "tx", "shear", "zy", "zx", "flip_vertical", "flip_horizontal")
        expected = generator.apply_transform(image, dict(zip(names, transform, strict=True)))
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_sampled_transforms_cover_their_ranges():
    augment = Augment(10, width_shift=0.1, height_shift=3, shear=0.2, zoom=0.2, horizontal_flip=True)
    transform = sample_transforms(augment, KEY, (4000, 20, 50, 1))
    spans = [
        transform.rotation,
        transform.shift_columns,
        transform.shift_rows,
        transform.shear,
        transform.zoom_rows - 1,
        transform.zoom_columns - 1,
    ]
    for values, limit in zip(spans, [10, 5, 3, 0.2, 0.2, 0.2], strict=True):
        np.testing.assert_allclose([values.min(), values.max()], [-limit, limit], rtol=0.01)
    assert abs(np.corrcoef(transform.zoom_rows, transform.zoom_columns)[0, 1]) < 0.05
    assert 0.47 < transform.flip_columns.mean() < 0.53
    assert not transform.flip_rows.any()


def test_default_augment_is_identity():
    images = np.random.default_rng(0).random((3, 5, 6, 3), np.float32)
    np.testing.assert_array_equal(jax.jit(Augment())(KEY, images), images)


@pytest.mark.parametrize(
    "settings", [{"zoom": 1}, {"rotation": -5}, {"shear": float("nan")}, {"resized_crop": 0}, {"erasing": 2}]
)
def test_invalid_ranges_are_rejected(settings):
    with pytest.raises(InputError):
        Augment(**settings)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("factor", [0.3, 1.7])
@pytest.mark.parametrize("name", ["Brightness", "Contrast", "Color"])
def test_color_adjustment_matches_pillow(name, factor, channels):
    image = np.random.default_rng(0).integers(0, 256, (9, 7, channels), np.uint8)
    expected = np.atleast_3d(getattr(ImageEnhance, name)(Image.fromarray(image.squeeze())).enhance(factor))
    factors = [factor if other == name else None for other in ("Brightness", "Contrast", "Color")]
    for images, scale in ((image[None], 1), (image[None] / np.float32(255), 255)):
        result = np.float32(color.adjust_colors(jax.numpy.asarray(images), *factors)[0]) * scale
        np.testing.assert_allclose(result, expected, atol=1.5)  # Pillow rounds its gray, and truncates


def test_color_jitter_precedes_and_custom_function_follows_normalization():
    images = np.full((2000, 1, 1, 3), 100, np.uint8)

    def normalize(x):
        return (x - 100.0) / 10

    jittered = augment_and_normalize(Augment(brightness=0.4), KEY, images, normalize)
    np.testing.assert_allclose([jittered.min(), jittered.max()], [-4, 4], atol=0.1)
    np.testing.assert_array_equal(augment_and_normalize(lambda key, x: 2 * x + 1, KEY, images, normalize), 1)


def test_resized_crop_matches_pillow():
    height, width = 14, 20
    images = np.random.default_rng(0).random((8, height, width, 1), np.float32)
    crops = boxes.sample_crops(jax.random.uniform(KEY, (4, 8)), 0.2)
    results = warp_bilinear(images, sample_transforms(Augment(), KEY, images.shape), crops)
    for image, result, (row, column, crop_height, crop_width) in zip(
        images, results, np.transpose(crops), strict=True
    ):
        box = np.clip(
            [column - crop_width / 2, row - crop_height / 2, column + crop_width / 2, row + crop_height / 2],
            0,
            1,
        )
        box = tuple((box * [width, height, width, height]).tolist())
        expected = Image.fromarray(image[..., 0]).resize((width, height), Image.BILINEAR, box)
        np.testing.assert_allclose(result[..., 0], expected, atol=1e-4)


@pytest.mark.parametrize("nearest", [False, True])
def test_separable_warp_matches_general_warp(nearest):
    images = np.random.default_rng(0).random((8, 14, 20, 3), np.float32)
    augment = Augment(
        zoom=0.3, width_shift=0.2, height_shift=3, horizontal_flip=True, vertical_flip=True, nearest=nearest
    )
    expected = warp_images(
        images, sample_transforms(augment, KEY, images.shape), None, nearest=nearest, is_separable=False
    )
    np.testing.assert_allclose(augment(KEY, images), expected, atol=1e-6)
    text = jax.jit(augment.__call__).trace(KEY, images).lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"slice_sizes = array<i64: ([\d, ]+)>", text)) == {"1, 14, 1, 3", "1, 1, 20, 3"}


def test_crops_are_in_bounds_and_cover_their_ranges():
    row, column, height, width = map(
        np.asarray, boxes.sample_crops(np.random.default_rng(0).random((4, 5000)), 0.3)
    )
    assert stats.kstest(height * width, stats.uniform(0.3, 0.7).cdf).pvalue > 0.01
    np.testing.assert_allclose([(width / height).min(), (width / height).max()], [3 / 4, 4 / 3], rtol=0.01)
    assert (np.abs([row - 0.5, column - 0.5]) + [height / 2, width / 2] <= 0.5 + 1e-6).all()  # noqa: RUF005


def test_erasing_fills_one_box_with_its_probability():
    images = np.random.default_rng(0).random((1000, 40, 40, 1), np.float32)
    results = np.asarray(jax.jit(Augment(erasing=0.25))(KEY, images))
    changed = (results != images)[..., 0]
    erased = changed[changed.any(axis=(1, 2))]
    assert 210 < len(erased) < 290
    np.testing.assert_array_equal(erased, erased.any(1, keepdims=True) & erased.any(2, keepdims=True))
    np.testing.assert_allclose(
        [erased.mean((1, 2)).min(), erased.mean((1, 2)).max()], [0.02, 1 / 3], atol=0.02
    )
    np.testing.assert_allclose(results[changed], 0.5, atol=0.03)


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.4, 0), (0, 1), (0.4, 1)])
def test_label_mixing_weight_equals_pixel_mixing_weight(mixup, cutmix):
    labels = np.arange(2000) % 2
    images = np.broadcast_to(np.float32(labels)[:, None, None, None], (2000, 8, 12, 1))
    weights = np.float32(np.arange(2000) != 6)
    mixed = mixing.mix_examples(KEY, jax.numpy.asarray(images), labels, weights, mixup, cutmix)
    expected = (1 - mixed.partner_weight) * labels + mixed.partner_weight * mixed.partner_labels
    np.testing.assert_allclose(mixed.images.mean((1, 2, 3)), expected, atol=1e-5)
    assert mixed.partner_weight[7] == 0  # its partner is masked
    is_cutmix = np.isin(mixed.images, (0, 1)).all((1, 2, 3))
    assert is_cutmix.mean() == pytest.approx(bool(cutmix) / (bool(mixup) + bool(cutmix)), abs=0.04)
    if not cutmix:
        assert stats.kstest(np.asarray(mixed.partner_weight), stats.beta(mixup, mixup).cdf).pvalue > 0.01
