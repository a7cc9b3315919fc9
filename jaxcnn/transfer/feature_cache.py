"""An on-disk cache of one backbone's features, with a checksummed record for each image.

Records are appended as they are computed, so a killed process loses only the batches in flight.
"""

import zlib
from contextlib import suppress

import numpy as np

from jaxcnn import storage
from jaxcnn.data.cache import cache_entries


class FeatureCache:
    """Maps an image's content digest to its features. A cache that cannot be read or written is skipped.

    Args:
        backbone_key: a hash of everything, apart from the image, that determines the features.
        feature_count: the length of a feature vector.
        description: what `jaxcnn cache` lists for this entry.
    """

    def __init__(self, backbone_key: str, feature_count: int, description: str) -> None:
        self._entry = cache_entries.Entry(backbone_key, storage.compute_key(feature_count))
        self._description = description
        fields = [("checksum", "<u4"), ("digest", "<u8"), ("features", "<f4", (feature_count,))]
        self._record_dtype = np.dtype(fields)

    def read(self, digests: np.ndarray) -> dict[int, np.ndarray]:
        """Return the features of those `digests` that have a record with a valid checksum."""
        with suppress(OSError), self._entry.locked():
            path = self._entry.path("features")
            if record_count := path.stat().st_size // self._record_dtype.itemsize:
                mapped = np.memmap(path, self._record_dtype, "r", shape=record_count)
                records = np.asarray(mapped[np.isin(mapped["digest"], digests)])
                records = records[records["checksum"] == _compute_checksums(records)]
                path.touch()  # eviction is by modification time
                return dict(zip(records["digest"].tolist(), records["features"], strict=True))
        return {}

    def reserve_records(self, record_count: int) -> bool:
        """Evict the least recently used entries until `record_count` more records fit, if they can."""
        with suppress(OSError):
            return cache_entries.reserve_capacity(record_count * self._record_dtype.itemsize)
        return False

    def append_records(self, digests: np.ndarray, features: np.ndarray) -> None:
        """Add a record for each of `digests` (N,), with its row of `features` (N, feature_count)."""
        records = np.zeros(len(digests), self._record_dtype)
        records["digest"], records["features"] = digests, features
        records["checksum"] = _compute_checksums(records)
        with suppress(OSError), self._entry.locked(), self._entry.path("features").open("ab") as file:
            file.truncate(file.tell() - file.tell() % records.itemsize)  # the last record may be partial
            file.write(records.tobytes())
            self._entry.write_record(self._description)


def _compute_checksums(records: np.ndarray) -> np.ndarray:
    payloads = records.view(np.uint8).reshape(-1, records.itemsize)[:, records.dtype["checksum"].itemsize :]
    return np.fromiter(map(zlib.crc32, payloads), np.uint32, len(records))
