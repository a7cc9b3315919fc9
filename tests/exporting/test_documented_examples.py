"""The Python examples in docs/export.md, extracted and run."""

import io
import re
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import jaxcnn
from jaxcnn import data
from tests.support import LINEAR, ROOT, generate_color_stripes, generate_stripes

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)


def run_examples(*markers):
    """Execute the examples that contain any of `markers`, in order, and return their globals."""
    namespace = {}
    for example in EXAMPLES:
        if any(marker in example for marker in markers):
            exec(example, namespace)
    return namespace


def encode_image(image, file_format="png", **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def encode_variants(rgb, white=65535):
    """Return files of one uint8 RGB image by name. Deep ones run from 0 to `white`."""
    image, deep = Image.fromarray(rgb), np.rint(rgb * (white / 255)).astype(np.uint16)
    alpha = np.where(rgb[..., 0] < 100, 0, 255).astype(np.uint8)
    alpha[0] = 128
    gray, deep_gray, deep_alpha = image.convert("L"), deep[..., 0].copy(), alpha.astype(np.uint16) * 257
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    tifffile.imwrite(deep_tiff := io.BytesIO(), deep, photometric="rgb")
    return {
        "rgba.png": encode_image(Image.fromarray(np.dstack([rgb, alpha]))),
        "gray-alpha.png": encode_image(Image.fromarray(np.dstack([gray, alpha]))),
        "palette.png": encode_image(image.quantize(16)),
        "palette-transparent.png": encode_image(image.quantize(4), transparency=0),
        "transparent.gif": encode_image(image.quantize(4), "gif", transparency=0),
        "bilevel.png": encode_image(image.convert("1")),
        "cmyk.jpg": encode_image(image.convert("CMYK"), "jpeg"),
        "cmyk.tif": encode_image(image.convert("CMYK"), "tiff"),
        "rotated.jpg": encode_image(image, "jpeg", exif=exif),
        "rotated.png": encode_image(image, exif=exif),
        "rotated.tif": encode_image(image, "tiff", exif=exif),
        "gray16.png": encode_image(Image.fromarray(deep_gray)),
        "gray16.pgm": encode_image(Image.fromarray(deep_gray), "ppm"),
        "gray16-rotated.png": encode_image(Image.fromarray(deep_gray), exif=exif),
        "gray16-rotated.tif": encode_image(Image.fromarray(deep_gray), "tiff", exif=exif),
        "gray16-transparent.png": encode_image(Image.fromarray(deep_gray), transparency=int(deep_gray[0, 0])),
        "gray16-alpha.png": imagecodecs.png_encode(np.dstack([deep_gray, deep_alpha])),
        "rgb16.png": imagecodecs.png_encode(deep),
        "rgba16.png": imagecodecs.png_encode(np.dstack([deep, deep_alpha])),
        "rgb16.tif": deep_tiff.getvalue(),
    }


@pytest.mark.parametrize("drop_alpha", [False, True])
@pytest.mark.parametrize("intensity", [None, (0, 65535), (100, 4095)])
def test_read_image_returns_the_pixels_that_predict_reads(intensity, drop_alpha):
    read_image = run_examples("def read_image")["read_image"]
    preprocessing = data.Preprocessing((16, 16, 3), intensity=intensity, drop_alpha=drop_alpha)
    rgb = generate_color_stripes(1, size=16)[0][0]
    for name, content in encode_variants(rgb, intensity[1] if intensity else 65535).items():
        actual = np.asarray(read_image(io.BytesIO(content), preprocessing.to_json()), int)
        np.testing.assert_allclose(actual, preprocessing.read_one(content), rtol=0, atol=1, err_msg=name)


@pytest.mark.parametrize("channel_count", [2, 4])
def test_12_bit_png_with_alpha_keeps_its_depth(channel_count):
    expected = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    samples = np.rint(expected * (4095 / 255)).astype(np.uint16).repeat(channel_count, axis=-1)
    samples[..., -1] = 65535
    actual = data.Preprocessing((16, 16, 1), intensity=(0, 4095)).read_one(imagecodecs.png_encode(samples))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("multi_label", [False, True])
def test_classify_returns_the_labels_of_predict(multi_label):
    images, labels = generate_color_stripes(90, size=8)
    targets = np.c_[labels > 0, labels < 2, labels == 1] if multi_label else labels
    run = jaxcnn.fit(LINEAR, data.load((images, targets), quiet=True), epochs=10, report=False, verbose=False)
    run = jaxcnn.set_threshold(run, run.classes[1], recall=0.5)
    Image.fromarray(images[0]).save("rex.jpg")
    files = []
    for index, image in enumerate(generate_stripes(3, seed=5)[0].repeat(3, axis=-1)):
        for name, content in encode_variants(image).items():
            files.append(Path(f"{index}-{name}"))
            files[-1].write_bytes(content)
    expected = [set(prediction.labels) for prediction in run.predict(files)]
    assert len(set(map(frozenset, expected))) >= 3
    for name in ("pets.onnx", "pets.jax"):
        jaxcnn.export(run, name)
        classify = run_examples("def read_image", f'"{name}"')["classify"]
        assert [set(classify(file)) for file in files] == expected, name
