import io
import json
from pathlib import Path

import jax
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise, generate_smooth_image, png_bytes, save_image, tiff_bytes


def read_image(source, shape, **settings):
    return data.Preprocessing(shape, **settings).read([source])[0].astype(int)


@given(
    form=st.sampled_from([(1, 1), (1, 2), (1, 4), *((c, d) for c in (1, 2, 3, 4) for d in (8, 16))]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    keyed=st.booleans(),
    seed=st.integers(0, 99),
)
def test_png_formats_are_scaled_and_composited_on_white(form, size, keyed, seed):
    channels, depth = form
    samples = np.random.default_rng(seed).integers(0, 2**depth, (*size, channels))
    has_alpha = channels in (2, 4)
    key = samples[0, 0] if keyed and not has_alpha else None
    unit = samples / (2**depth - 1)
    color = unit[..., :-1] if has_alpha else unit
    alpha = unit[..., -1:] if has_alpha else (samples != key).any(axis=2, keepdims=True)
    expected = np.broadcast_to(255 * (color * alpha + 1 - alpha), (*size, 3))
    assert_allclose(read_image(png_bytes(samples, depth, key), (*size, 3)), expected, atol=2.5)


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_transparent_palette_entry_is_white(suffix):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([0, 0, 0, 200, 10, 20])
    assert read_image(save_image(f"a.{suffix}", image, transparency=0), (1, 2, 3)).tolist() == [
        [[255] * 3, [200, 10, 20]]
    ]


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tif"), ("RGB", "jpg"), ("P", "bmp")])
def test_color_modes_convert_to_rgb(mode, suffix):
    original = generate_smooth_image(16, 16)
    image = Image.fromarray(original).convert(mode, palette=Image.Palette.ADAPTIVE)
    path = save_image(f"a.{suffix}", image, **({"quality": 100, "subsampling": 0} if suffix == "jpg" else {}))
    assert_allclose(read_image(path, (16, 16, 3)), original, atol=5)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_fast_jpeg_path_matches_pillow(mode, channels):
    path = save_image("a.jpg", Image.fromarray(generate_smooth_image(150, 201)).convert(mode))
    with Image.open(path) as image:
        image = image.convert("L" if channels == 1 else "RGB")
    assert_array_equal(read_image(path, (150, 201, channels)), np.atleast_3d(image))
    reduced = np.atleast_3d(image.resize((40, 30), Image.BILINEAR))
    assert np.abs(read_image(path, (30, 40, channels)) - reduced).mean() < 2


EXIF_TRANSFORMS = {  # the stored form of an upright image under each EXIF orientation
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation_applies_in_training_and_prediction(suffix):
    upright = generate_smooth_image(32, 48)
    settings = {"jpg": {"quality": 98, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    for orientation, store in EXIF_TRANSFORMS.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        save_image(f"set/{orientation % 2}/{orientation}.{suffix}", store(upright), exif=exif, **settings)
    inspection = data.inspect("set", hold_out=0)
    train = inspection.dataset.train
    assert inspection.sizes == {"32 x 48": 8}
    assert np.abs(train.images.astype(int) - upright).max() < 8
    assert_array_equal(inspection.dataset.preprocessing.read(train.names), train.images)


def resize_with_pillow(upright, rule):
    """Return Pillow's 20 x 24 px results. A crop's offset is rounded by up to 1/8 of an output pixel."""
    image, (height, width, _) = Image.fromarray(upright), upright.shape
    if rule == "stretch":
        return [image.resize((24, 20), Image.BILINEAR)]
    scale = min(height / 20, width / 24)
    margin = max(height - 20 * scale, width - 24 * scale, 1)
    centers = (0.5 + eighths * scale / 8 / margin for eighths in (-1, 0, 1))
    return [ImageOps.fit(image, (24, 20), Image.BILINEAR, centering=(x, x)) for x in centers]


@pytest.mark.parametrize("rule", ["stretch", "crop"])
def test_dct_scaling_does_not_shift_image(rule):
    rounding_sizes = [(156, 188), (153, 185), (159, 191)]  # an eighth of each rounds up to 20 x 24
    sizes = [*rounding_sizes, *np.random.default_rng(0).integers(90, 201, (100, 2))]
    for index, size in enumerate(sizes):
        upright, exif = generate_smooth_image(*size), Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation = index % 8 + 1
        content = encode_image(
            EXIF_TRANSFORMS[orientation](upright), "JPEG", exif=exif, quality=98, subsampling=0
        )
        result = read_image(content, (20, 24, 3), resize=rule)
        error = min(
            np.abs(result - np.asarray(expected)).mean() for expected in resize_with_pillow(upright, rule)
        )
        assert error < 1.2, size  # a shift by one pixel would make it 10


@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 3])),
    resize=st.sampled_from(["stretch", "crop", "pad"]),
    kind=st.sampled_from(["JPEG", "PNG"]),
)
def test_resize_preserves_constant_value(size, shape, resize, kind):
    result = read_image(encode_image(np.full((*size, 3), 128, np.uint8), kind), shape, resize=resize)
    assert result.shape == shape
    assert set(np.unique(result)) - ({0} if resize == "pad" else set()) == {128}


@pytest.mark.parametrize("shape", [(9, 9, 1), (9, 200, 1)])
def test_downsampling_does_not_alias(shape):
    stripes = np.tile(np.uint8([[0], [254]]), (50, 100))
    assert np.abs(read_image(stripes, shape) - 127).max() < 13


def test_jpeg_upsampling_matches_array_upsampling():
    small = generate_smooth_image(21, 27)
    content = encode_image(small, "JPEG", quality=98, subsampling=0)
    assert np.abs(read_image(content, (64, 64, 3)) - read_image(small, (64, 64, 3))).mean() < 1.5


@pytest.mark.parametrize("deflate", [False, True])
def test_12_bit_rgb_tiff_keeps_precision(deflate):
    samples = np.random.default_rng(0).integers(0, 4096, (6, 5, 3)).astype("<u2")
    assert_allclose(
        read_image(tiff_bytes(samples, deflate), (6, 5, 3), intensity=(0, 4095)),
        samples / 4095 * 255,
        atol=0.51,
    )


def test_resize_modes():
    stripes = np.repeat(np.array([10, 100, 200], np.uint8), 4)[None].repeat(4, axis=0)  # 4 x 12
    assert read_image(stripes, (3, 3, 1), resize="stretch")[:, 0].max() < 40
    assert_array_equal(read_image(stripes, (4, 4, 1), resize="crop"), 100)
    assert_array_equal(
        read_image(stripes, (8, 12, 1), resize="pad")[..., 0], np.pad(stripes, [(2, 2), (0, 0)])
    )
    assert read_image(np.full((1, 900), 255, np.uint8), (9, 9, 1), resize="pad").sum() == 9 * 255


def test_input_types_read_identically():
    pixels = generate_smooth_image(8, 8).repeat(2, axis=0).repeat(3, axis=1)
    path, preprocessing = save_image("a.png", pixels), data.Preprocessing((8, 8, 3))
    expected = generate_smooth_image(8, 8)[None]
    forms = [[path], str(path), [Image.fromarray(pixels)], pixels, pixels[None], [pixels], pixels[None] / 255]
    for form in [*forms, pixels[None].astype(np.float32), np.array([str(path)]), jax.numpy.asarray(pixels)]:
        assert_array_equal(preprocessing.read(form), expected)
    assert_array_equal(preprocessing.read(np.dstack([pixels, np.zeros((16, 24), np.uint8)])), expected | 255)
    assert preprocessing.read([]).shape == (0, 8, 8, 3)


def test_opened_jpeg_matches_its_file():
    path = save_image("a.jpg", generate_noise(90, 90, 3))
    with Image.open(path) as image:
        assert_array_equal(read_image(image, (16, 16, 3)), read_image(path, (16, 16, 3)))
        assert image.size == (90, 90)


def encode_image(image, kind, **settings):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, kind, **settings)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (encode_image(generate_noise(64, 64, 3), "JPEG")[:1500], "truncated"),
        (encode_image(generate_noise(64, 64, 3), "JPEG", progressive=True)[:2000], "truncated"),
        (encode_image(generate_noise(64, 64, 3), "JPEG")[:1500] + b"\xff\xd9", "truncated"),
        (encode_image(generate_noise(64, 64, 3), "JPEG")[:1500] + bytes(9000), "truncated"),
        (encode_image(generate_noise(64, 64, 3), "PNG")[:1500], "truncated"),
        (
            encode_image(
                generate_noise(4, 4), "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))] * 2
            ),
            "3 pages",
        ),
        (tiff_bytes(generate_noise(4, 4, 4)), "4 channels"),
        (tiff_bytes(generate_noise(4, 4, 13)), "many-channel TIFF"),
        (encode_image(np.full((4, 4), np.nan, np.float32), "TIFF"), "NaN"),
        (png_bytes(generate_noise(1, 1, 1), 8, claimed_size=(20_000, 20_000)), "limit of 175,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_file_and_cause(content, cause):
    Path("bad.img").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.img.*{cause}"):
        read_image("bad.img", (8, 8, 3))


@pytest.mark.filterwarnings("ignore:::PIL")
@given(
    kind=st.sampled_from(["JPEG", "PNG", "TIFF", "GIF", "BMP", "WEBP"]),
    rng=st.randoms(use_true_random=False),
)
def test_corrupt_file_decodes_or_raises_input_error(kind, rng):
    content = bytearray(encode_image(generate_smooth_image(12, 12), kind))
    for _ in range(3):
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(4)
    try:
        outcome = read_image(bytes(content), (8, 8, 3)).shape
    except InputError as error:
        outcome = str(error).partition(":")[0]
    assert outcome in [(8, 8, 3), "Cannot read an image"]


@pytest.mark.parametrize(
    "mean", [0.5, (0.1, 0.2, 0.3), generate_noise(4, 5, 3) / 255], ids=["number", "channels", "image"]
)
def test_normalize_matches_under_jit_and_after_serialization(mean):
    preprocessing = data.Preprocessing((4, 5, 3), "pad", (0, 4095), mean=mean, std=0.25)
    restored = data.Preprocessing.from_json(json.loads(json.dumps(preprocessing.to_json())))
    assert {restored} == {preprocessing}
    batch = generate_noise(2, 4, 5, 3, seed=1)
    for result in (restored.normalize(batch), jax.jit(restored.normalize)(batch)):
        assert result.dtype == np.float32
        assert_allclose(result, (batch / 255 - np.asarray(mean)) / 0.25, atol=1e-6)


def test_heic_is_read_upright():
    upright, exif = generate_smooth_image(64, 96), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pillow_heif.from_pillow(Image.fromarray(EXIF_TRANSFORMS[6](upright))).save(
        "a.HEIC", quality=95, exif=exif.tobytes()
    )
    assert np.abs(read_image("a.HEIC", (64, 96, 3)) - upright).mean() < 3


@pytest.mark.parametrize(
    "tiff_options", [{}, {"compression": "lzw", "predictor": True}, {"byteorder": ">"}, {"planarconfig": 2}]
)
@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float64", 5000), ("uint16", 4095), ("int16", 900)]
)
def test_high_depth_rgb_tiffs_keep_precision(dtype, white, tiff_options):
    images = generate_noise(4, 6, 5, 3)
    images[0, 0, :2] = [[0], [255]]
    for index, image in enumerate(images):
        Path(f"set/{index // 2}").mkdir(parents=True, exist_ok=True)
        samples = (image / 255 * white).astype(dtype)
        samples = np.moveaxis(samples, 2, 0) if "planarconfig" in tiff_options else samples
        tifffile.imwrite(f"set/{index // 2}/{index}.tif", samples, photometric="rgb", **tiff_options)
    assert_allclose(data.load("set", hold_out=0).train.images.astype(int), images, atol=0.6)


@pytest.mark.parametrize(
    ("dtype", "region", "value", "file_count"),
    [
        ("uint16", np.s_[0, 0], 65535, 1),
        ("uint16", np.s_[5, 5:9], 4095, 20),
        ("uint16", np.s_[:, :20], 65535, 20),
        ("uint16", np.s_[:], 50000, 1),
        ("int32", np.s_[:10], -9999, 9),
        ("float32", np.s_[:10], np.finfo("f4").min, 9),
        ("float32", np.s_[:10], np.nan, 9),
    ],
)
def test_intensity_range_ignores_hot_pixels_and_no_data(dtype, region, value, file_count):
    images = np.random.default_rng(0).integers(100, 401, (20, 32, 32)).astype(dtype)
    for index, image in enumerate(images):
        image[region] = value if index < file_count else image[region]
        save_image(f"set/{index // 10}/{index}.tif", image)
    for source in ["set", (images, np.arange(20) // 10)][: 1 + (dtype == "uint16")]:
        dataset = data.load(source, hold_out=0)
        assert dataset.preprocessing.intensity == (100, 400)
        assert_array_equal(dataset.train.images[0, ..., 0][region], 255 if value > 0 else 0)


def test_small_bright_spots_are_not_hot_pixels():
    y, x = np.mgrid[:128, :128]
    for index in range(4):
        spot = 3000 * np.exp(-((y - 20.3 - index) ** 2 + (x - 40.6) ** 2) / 8)
        save_image(
            f"set/{index % 2}/{index}.png",
            np.uint16(100 + generate_noise(128, 128, seed=index) // 8 + spot),
        )
    assert data.load("set").preprocessing.intensity[1] > 2900


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_fourth_band_is_distinguished_from_alpha(suffix, capsys):
    images, cut_out = generate_noise(4, 8, 8, 3), np.uint8(np.eye(8) * 255)
    for index, image in enumerate(images):
        save_image(
            f"bands/{index // 2}/{index}.{suffix}", np.dstack([image, generate_noise(8, 8, seed=index)])
        )
        save_image(f"icons/{index // 2}/{index}.{suffix}", np.dstack([image, cut_out]))
    assert_array_equal(data.load("icons", hold_out=0).train.images, images | ~cut_out[..., None])
    dataset = data.load("bands", hold_out=0)
    assert_array_equal(dataset.train.images, images)
    assert_array_equal(
        data.Preprocessing.from_json(dataset.preprocessing.to_json()).read(dataset.train.names), images
    )
    assert "`drop_alpha=False`" in capsys.readouterr().err
    assert data.load("bands", drop_alpha=False).train.images[:].mean() > 170
