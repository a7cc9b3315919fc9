"""A corrupt cache entry is detected and recomputed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcnn import data, storage
from jaxcnn.data.cache import cache_entries, checksums
from tests.data.samples import write_images


def zero_tail(content):
    """Keeps the size and any .npy header valid."""
    return content[:-16] + bytes(16)


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def truncate_content(content):
    return content[:-5]


def corrupt_file(path, corrupt):
    """Replaces the inode, so that arrays mapped from the original file keep their values."""
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(corrupt(content))


def load_cached_arrays():
    split = data.load("set").train
    return split.images[:], split.digests, split.source_images.compute_thumbnails()


@pytest.mark.parametrize("corrupt", [zero_tail, flip_last_bit, truncate_content])
@pytest.mark.parametrize("kind", ["pixels", "npy", "likeness", "json"])
def test_corrupt_decoded_split_is_rebuilt_once(kind, corrupt, decoded_images):
    write_images("set", {"a": 6, "b": 6})
    expected = load_cached_arrays()
    [entry] = [entry for entry in cache_entries.list_entries() if entry.path("pixels").exists()]
    corrupt_file(entry.path(kind), corrupt)
    for expected_decode_count in (12, 0):
        decoded_images.clear()
        for actual_array, expected_array in zip(load_cached_arrays(), expected, strict=True):
            assert_array_equal(actual_array, expected_array)
        assert len(decoded_images) == expected_decode_count


@pytest.mark.parametrize("corrupt", [zero_tail, flip_last_bit, truncate_content])
def test_corrupt_array_is_recomputed(corrupt):
    expected = np.arange(1, 100)
    cache_entries.get_or_compute_array("numbers", "state", lambda: expected)
    corrupt_file(cache_entries.list_entries()[0].path("npy"), corrupt)
    assert_array_equal(cache_entries.get_or_compute_array("numbers", "state", lambda: expected), expected)
    assert_array_equal(cache_entries.get_or_compute_array("numbers", "state", pytest.fail), expected)


def test_no_bit_flip_in_a_record_changes_its_value_or_breaks_the_listing():
    expected = np.array([1, 25])
    cache_entries.get_or_compute_array("links", "state", lambda: expected)
    [entry] = cache_entries.list_entries()
    content = entry.path("json").read_bytes()
    for index, byte in enumerate(content):
        entry.path("json").write_bytes(content[:index] + bytes([byte ^ 1]) + content[index + 1 :])
        assert isinstance(entry.description, str)
        assert_array_equal(cache_entries.get_or_compute_array("links", "state", lambda: expected), expected)
    assert_array_equal(cache_entries.get_or_compute_array("links", "state", pytest.fail), expected)


@pytest.mark.parametrize("offset", [128, 255, 256, 927])
def test_every_block_of_a_large_file_is_verified(offset, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(checksums, "_READ_BYTES", 100)
    expected = np.zeros(800, np.uint8)
    cache_entries.get_or_compute_array("zeros", "state", lambda: expected)
    path = cache_entries.list_entries()[0].path("npy")
    content = bytearray(path.read_bytes())
    content[offset] = 1
    path.with_name("corrupt").write_bytes(content)
    path.with_name("corrupt").replace(path)
    assert_array_equal(cache_entries.get_or_compute_array("zeros", "state", lambda: expected), expected)


def test_features_file_is_listed_evicted_and_cleared(monkeypatch):
    entry = cache_entries.Entry(storage.compute_key("network"), storage.compute_key("state"))
    for remove in (
        cache_entries.clear_cache,
        lambda: cache_entries.Entry(storage.compute_key("other"), entry.state).reserve_capacity(600),
    ):
        monkeypatch.setenv("JAXCNN_CACHE_GB", "1e-6")
        with entry.locked():
            entry.path("features").write_bytes(bytes(600))
        assert [(listed, listed.size) for listed in cache_entries.list_entries()] == [(entry, 600)]
        remove()
        assert cache_entries.list_entries() == []
