"""Small datasets in each format, written without the code under test."""

import gzip
import io
import os
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def generate_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def generate_smooth_image(height, width, seed=0):
    """Return a low-frequency RGB image, which JPEG compression and resizing barely change."""
    return np.asarray(
        Image.fromarray(generate_noise(3, 4, 3, seed=seed)).resize((width, height), Image.BICUBIC)
    )


def save_image(path, image, **settings):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **settings)
    return path


def write_images(root, counts, shape=(8, 8, 3)):
    """`counts` maps each directory to its number of distinct images. Return their pixels by path."""
    written = {}
    for directory, count in counts.items():
        for index in range(count):
            pixels = generate_noise(*shape, seed=zlib.crc32(f"{directory}/{index}".encode()))
            written[str(save_image(Path(root, directory, f"{index}.png"), pixels).resolve())] = pixels
    return written


def write_text(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def get_class_names(dataset, split="train"):
    return [dataset.classes[label] for label in getattr(dataset, split).labels]


def idx_bytes(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_mnist(directory, train=40, test=20):
    """MNIST's four files. Returns the images and labels of each split."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    written = {}
    for split, prefix, count in [("train", "train", train), ("test", "t10k", test)]:
        images, labels = written[split] = generate_noise(count, 28, 28, seed=count), np.arange(count) % 10
        Path(directory, f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
        Path(directory, f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels)))
    return written


def cifar_bytes(images, *label_columns):
    return b"".join(
        bytes(labels) + b"".join(image[:, :, channel].tobytes() for channel in range(3))
        for image, *labels in zip(images, *label_columns, strict=True)
    )


def write_cifar_archive(directory, classes=10, train=40, test=20):
    """The binary archive of CIFAR-10 or CIFAR-100. Returns the images and labels of each split."""
    written, files = {}, {}
    names = ("data_batch_1.bin", "test_batch.bin") if classes == 10 else ("train.bin", "test.bin")
    for split, name, count in zip(("train", "test"), names, (train, test), strict=True):
        images, labels = written[split] = (
            generate_noise(count, 32, 32, 3, seed=count),
            np.arange(count) * 7 % classes,
        )
        files[name] = cifar_bytes(images, *([labels] if classes == 10 else [labels // 5, labels]))
    if classes == 100:
        files["fine_label_names.txt"] = "".join(f"kind_{index}\n" for index in range(100)).encode()
    Path(directory).mkdir(parents=True, exist_ok=True)
    with tarfile.open(Path(directory, f"cifar-{classes}-binary.tar.gz"), "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"batches/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return written


def png_bytes(samples, depth, transparent=None, claimed_size=None):
    """A PNG of any depth, from (H, W, C) samples. Pillow cannot write most of these."""

    def encode_chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    height, width, channels = samples.shape
    bits = (samples.reshape(height, -1, 1).astype(int) >> np.arange(depth)[::-1] & 1).reshape(height, -1)
    rows = b"".join(b"\0" + row.tobytes() for row in np.packbits(bits, axis=1))
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBxxx", *(claimed_size or (width, height)), depth, color_type)
    key = b"" if transparent is None else encode_chunk(b"tRNS", np.asarray(transparent, ">u2").tobytes())
    body = (
        encode_chunk(b"IHDR", header)
        + key
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )
    return b"\x89PNG\r\n\x1a\n" + body


def tiff_bytes(samples, deflate=False):
    """A little-endian TIFF of three or more channels, the extra ones of no stated meaning."""
    height, width, channels = samples.shape
    strip = zlib.compress(samples.tobytes()) if deflate else samples.tobytes()
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if deflate else 1, 262: 2, 273: 8}
    tags |= {277: channels, 278: height, 279: len(strip)} | ({338: 0} if channels > 3 else {})
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return (
        struct.pack("<2sHI", b"II", 42, 8 + len(strip))
        + strip
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


def get_reference_directory(name):
    """Return the directory of a public dataset, or skip the test."""
    if "JAXCNN_REFERENCE_DATA" not in os.environ:
        pytest.skip("JAXCNN_REFERENCE_DATA does not name the reference data")
    return Path(os.environ["JAXCNN_REFERENCE_DATA"], name)
