"""Read the binary formats of MNIST and its variants (IDX, plain or gzipped), CIFAR-10 and CIFAR-100."""

import gzip
import math
import re
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from jaxcnn.config.data_options import Options
from jaxcnn.data import labels
from jaxcnn.data.contents import Examples, SourceContents
from jaxcnn.data.decoding import pixels
from jaxcnn.data.names import SPLITS, find_split_in_name
from jaxcnn.errors import InputError

IDX_IMAGES = re.compile(r"(.*)images[-.]idx[34]-\w+(\.gz)?")
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
PICKLED_BATCH = re.compile(r"data_batch_\d+|test_batch")

_CLASS_NAME_FILES = ("batches.meta.txt", "fine_label_names.txt")
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(image_files: list[Path], options: Options) -> SourceContents:
    column_major = options.column_major
    if column_major is None and image_files[0].name.startswith("emnist-"):
        column_major = True  # EMNIST is published transposed

    prefixes = {IDX_IMAGES.sub(r"\1", path.name): path for path in image_files}  # deduplicates x and x.gz
    splits: dict[str, Examples] = {}
    files = list(image_files)
    for prefix, path in prefixes.items():
        split = find_split_in_name(prefix) or "train"
        if split in splits:
            raise InputError(
                f"Both {splits[split].location} and {path.name} are {split} images. Pass one file."
            )
        label_files = sorted(p for p in path.parent.glob("*idx1*") if p.name.startswith(f"{prefix}labels"))
        if not label_files:
            raise InputError(f"{path} has no labels: {prefix}labels-idx1-ubyte is not in its directory.")
        files += label_files
        images = pixels.as_nhwc(_read_idx_array(path), str(path))
        names = labels.parse_label_array(_read_idx_array(label_files[0]), str(label_files[0])).values
        splits[split] = Examples.from_array(
            images.swapaxes(1, 2) if column_major else images, names, path.name, has_integer_labels=True
        )
    layout = "IDX files" + (", column by column" if column_major else "")
    ordered = {name: splits[name] for name in SPLITS if name in splits}
    return SourceContents(ordered, layout, column_major=column_major, files=tuple(files))


def _read_idx_array(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    has_magic_number = len(content) >= 4 and content[:2] == b"\0\0" and content[2] in _IDX_DTYPES
    if not has_magic_number or len(content) < 4 + 4 * content[3]:
        raise InputError(f"{path} is not an IDX file.")
    dtype, header_size = np.dtype(_IDX_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = np.frombuffer(content[4:header_size], ">u4").tolist()
    if len(content) - header_size != math.prod(shape) * dtype.itemsize:
        raise InputError(f"{path} is truncated or corrupt: its size does not match its shape, {shape}.")
    return np.frombuffer(content, dtype, offset=header_size).reshape(shape)


def read_cifar(paths: list[Path]) -> SourceContents:
    directory = paths[0].parent
    name_files = [directory / name for name in _CLASS_NAME_FILES if (directory / name).exists()]
    files = (*paths, *name_files)
    return replace(_parse_cifar({path.name: path.read_bytes() for path in files}, directory), files=files)


def read_cifar_archive(path: Path) -> SourceContents:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.isfile() and (CIFAR_BATCH.fullmatch(name) or name in _CLASS_NAME_FILES):
                files[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    if not any(map(CIFAR_BATCH.fullmatch, files)):
        raise InputError(f"{path} contains no binary CIFAR batches. Unpack it, and pass the directory.")
    return _parse_cifar(dict(sorted(files.items())), path)


def _parse_cifar(files: Mapping[str, bytes], source: Path) -> SourceContents:
    is_cifar100 = "train.bin" in files or "test.bin" in files
    lines = files.get(_CLASS_NAME_FILES[is_cifar100], b"").decode("utf-8-sig").splitlines()
    classes = tuple(filter(None, map(str.strip, lines)))
    classes = classes or (tuple(map(str, range(100))) if is_cifar100 else CIFAR10_CLASSES)
    label_bytes = 2 if is_cifar100 else 1  # CIFAR-100 has a coarse label before the fine one

    splits = {}
    for split in ("train", "test"):
        batches = {
            name: _parse_cifar_records(content, label_bytes, len(classes), source / name)
            for name, content in files.items()
            if CIFAR_BATCH.fullmatch(name) and name.startswith("test") == (split == "test")
        }
        if batches:
            records = np.concatenate(list(batches.values()))
            planes = records[:, label_bytes:].reshape(-1, 3, 32, 32)
            splits[split] = Examples(
                np.stack([planes[:, channel] for channel in range(3)], axis=-1),
                [classes[label] for label in records[:, label_bytes - 1].tolist()],
                [f"{name}[{row}]" for name, batch in batches.items() for row in range(len(batch))],
                str(source),
            )
    return SourceContents(splits, f"binary CIFAR-{100 if is_cifar100 else 10} batches", classes)


def _parse_cifar_records(content: bytes, label_bytes: int, class_count: int, path: Path) -> np.ndarray:
    record_size = label_bytes + 3 * 32 * 32
    if not content or len(content) % record_size:
        raise InputError(
            f"{path} is truncated or is not a CIFAR batch: its {len(content):,} bytes are not a "
            f"multiple of the record size, {record_size}."
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
    if (max_label := records[:, label_bytes - 1].max()) >= class_count:
        raise InputError(f"{path} has the label {max_label}, but there are only {class_count} classes.")
    return records
