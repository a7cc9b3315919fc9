"""Sequential and random access to a prepared tensorflow-datasets split, without TensorFlow."""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import fsspec
import numpy as np

from jaxcnn import storage
from jaxcnn.data.cache import scan_cache
from jaxcnn.data.contents import compute_file_state
from jaxcnn.errors import InputError

_INDEX_DTYPE = np.dtype([("shard", "i4"), ("start", "i8"), ("length", "i4"), ("label", "i4")])
_HEADER = struct.Struct("<Q4x")  # a TFRecord is a length, a checksum, the payload and a second checksum
_FOOTER_SIZE = 4


class RecordImages(Sequence[bytes]):
    """The encoded image (PNG or JPEG) of each record that tfds's file instructions select.

    The constructor scans each shard once, to index the record offsets and read `labels`.
    """

    def __init__(
        self, instructions: Sequence[Any], file_format: str, image_key: str, label_key: str, location: str
    ) -> None:
        self._shards = (_ArrayRecords if file_format == "array_record" else _TFRecords)(instructions)
        self._image_key, self.state = (
            image_key,
            _compute_fingerprint([str(instruction.filename) for instruction in instructions]),
        )
        self._index = scan_cache.get_or_scan(
            f"{location}: {label_key}", self.state, len(instructions), partial(self._build_index, label_key)
        )
        self.labels: list[int] = self._index["label"].tolist()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: Any) -> Any:
        shard, offset, length, _ = self._index[index].item()
        return _parse_features(self._shards.read(shard, offset, length))[self._image_key].bytes_list.value[0]

    def _build_index(self, label_key: str, shards: range) -> np.ndarray:
        rows = (
            (shard, offset, len(record), _parse_features(record)[label_key].int64_list.value[0])
            for shard in shards
            for offset, record in self._shards.iterate_shard(shard)
        )
        return np.fromiter(rows, _INDEX_DTYPE)


def _parse_features(record: bytes) -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature


def _compute_fingerprint(files: list[str]) -> str:
    if not files or "://" not in files[0]:
        return compute_file_state(files)
    filesystem, directory = fsspec.url_to_fs(files[0].rpartition("/")[0])  # one request for all shards
    fields = ("name", "size", "generation", "mtime")
    entries = filesystem.ls(directory, detail=True)
    return storage.compute_key(
        files, sorted([str(entry.get(field)) for field in fields] for entry in entries)
    )


class _Shards:
    """Base class of shard readers. Pickling one for a worker process omits its open files."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        self._instructions = instructions

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._instructions,)


class _ArrayRecords(_Shards):
    def __init__(self, instructions: Sequence[Any]) -> None:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        super().__init__(instructions)
        # A source holds a file descriptor until it is evicted. Other splits and Grain need descriptors too.
        max_open_shards = os.sysconf("SC_OPEN_MAX") // 16
        self._open_source = lru_cache(max_open_shards)(
            lambda shard: ArrayRecordDataSource([instructions[shard]])
        )
        self._locks = [threading.Lock() for _ in instructions]  # readers are not thread-safe

    def iterate_shard(self, shard: int) -> Iterator[tuple[int, bytes]]:
        return ((offset, self.read(shard, offset)) for offset in range(len(self._open_source(shard))))

    def read(self, shard: int, offset: int, length: int = 0) -> bytes:
        with self._locks[shard]:
            return self._open_source(shard)[offset]


class _TFRecords(_Shards):
    """In remote storage, sequential reads use an open file's buffer; any other read is one request."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        super().__init__(instructions)
        self._files = [fsspec.url_to_fs(str(instruction.filename)) for instruction in instructions]
        self._thread_state = threading.local()

    def iterate_shard(self, shard: int) -> Iterator[tuple[int, bytes]]:
        (filesystem, path), instruction = self._files[shard], self._instructions[shard]
        size = filesystem.size(path)
        with filesystem.open(path) as file:
            for index in range(instruction.skip + instruction.take):
                (length,) = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
                if (offset := file.tell()) + length + _FOOTER_SIZE > size:
                    hint = "Delete its directory and prepare the dataset again."
                    raise InputError(f"{instruction.filename} is truncated. {hint}")
                record = file.read(length + _FOOTER_SIZE)[:length]
                if index >= instruction.skip:
                    yield offset, record

    def read(self, shard: int, offset: int, length: int) -> bytes:
        (filesystem, path), state = self._files[shard], vars(self._thread_state)
        is_sequential = state.get("next") == (shard, offset)
        state["next"] = shard, offset + length + _FOOTER_SIZE + _HEADER.size
        if not is_sequential:
            if "file" in state:
                state.pop("file").close()
            return filesystem.cat_file(path, offset, offset + length)
        if "file" not in state:
            state["file"] = filesystem.open(path)
        state["file"].seek(offset)
        return state["file"].read(length)
