import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, signal

from jaxcnn.analysis import filters, walkthrough
from jaxcnn.errors import InputError

rng = np.random.default_rng(0)
PLANE, IMAGE = rng.normal(size=(11, 14)), rng.integers(0, 256, (11, 14, 3), np.uint8)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4), st.integers(0, 3))
def test_convolve_matches_scipy_correlation(height, width, stride, padding):
    kernel = np.random.default_rng(1).normal(size=(height, width))
    expected = signal.correlate2d(np.pad(PLANE, padding), kernel, "valid")[::stride, ::stride]
    np.testing.assert_allclose(filters.convolve(PLANE, kernel, stride, padding), expected, atol=1e-12)
    assert int(filters.output_size(len(PLANE), height, stride, padding)) == len(expected)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("sobel-vertical", ndimage.sobel(PLANE, axis=1, mode="constant")),
        ("sobel-horizontal", ndimage.sobel(PLANE, axis=0, mode="constant")),
        ("1,0,-1; 2 0 -2; 1, 0, -1;", -ndimage.sobel(PLANE, axis=1, mode="constant")),
        ("blur", ndimage.uniform_filter(PLANE, 3, mode="constant")),
        ("sharpen", PLANE - ndimage.laplace(PLANE, mode="constant")),
    ],
)
def test_named_kernels_match_scipy(kernel, expected):
    np.testing.assert_allclose(filters.convolve(PLANE, kernel, padding=1), expected, atol=1e-12)


@given(st.integers(1, 5), st.none() | st.integers(1, 4))
def test_pool_matches_scipy(size, stride):
    valid_windows = tuple(slice(size // 2, side - (size - 1) // 2, stride or size) for side in PLANE.shape)
    for kind, reference in (("max", ndimage.maximum_filter), ("average", ndimage.uniform_filter)):
        np.testing.assert_allclose(
            filters.pool(PLANE, size, stride, kind), reference(PLANE, size)[valid_windows]
        )


def test_planes_match_pillow():
    image = Image.fromarray(IMAGE)
    np.testing.assert_allclose(255 * filters.planes(IMAGE), np.array(image.split()))
    np.testing.assert_allclose(255 * filters.grey(image), image.convert("L"), atol=0.51)
    assert filters.binary(np.array([[0, 127, 128, 255]], np.uint8)).tolist() == [[0, 0, 1, 1]]
    assert filters.relu([-1, 0, 2]).tolist() == [0, 0, 2]


def test_kernel_steps_report_output_sizes():
    [(heading, panels)] = walkthrough.build_kernel_panels(IMAGE, ["blur"], stride=2, padding=1).items()
    assert "(11 - 3 + 2*1) / 2 + 1 = 6 high" in heading
    assert "7.50, not whole, so 7 wide" in heading
    assert [panel.caption[1] for panel in panels] == ["11x14", "3x3", "6x7", "6x7", "3x3", "3x3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PLANE, "emboss"), "must be one of"),
        ((PLANE, "1,2;3"), "must be one of"),
        ((PLANE, "nan"), "must be one of"),
        ((PLANE, ""), "must be one of"),
        ((PLANE, np.ones((12, 1))), "does not fit"),
        ((PLANE, "blur", 0), "at least 1"),
        ((IMAGE, "blur"), "`plane` must have shape"),
    ],
)
def test_convolve_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        filters.convolve(*arguments)
