"""Mark and recognize jaxcnn's output files, so that they are not read as part of a dataset."""

import io
import os
import zlib
from collections.abc import Collection
from pathlib import Path

from PIL import Image, PngImagePlugin

from jaxcnn.data.names import split_words
from jaxcnn.errors import InputError

SIGNATURE = "Drawn by jaxcnn"
HEAT_MAP_SUFFIX = ".heat.png"
PREDICTION_COLUMNS = ("file", "label", "probability")
MULTI_LABEL_COLUMNS = ("file", "labels", "probability")
EVALUATION_COLUMNS = ("file", "label", "predicted", "correct", "trained_on")
AUDIT_COLUMNS = ("file", "label", "suggested", "suggestion_is", "probability", "issue", "split", "set")

_EXPORT_SUFFIXES = (".jax", ".safetensors")
_PNG_HEAD_BYTES = 256  # bytes, within which Pillow and Matplotlib put a PNG's text
_PNG_END_BYTES = 12  # the IEND chunk
_CHECKSUM_COMMENTS = {"svg": b"<!-- jaxcnn crc32 %s -->\n", "pdf": b"%% jaxcnn crc32 %s\n"}


def encode_signed_png(image: Image.Image) -> bytes:
    (text := PngImagePlugin.PngInfo()).add_text("Creator", SIGNATURE)
    image.save(buffer := io.BytesIO(), "png", pnginfo=text, compress_level=3)
    return add_checksum(buffer.getvalue(), "png")


def add_checksum(content: bytes, file_format: str) -> bytes:
    """Return a "png", "svg" or "pdf" file with its CRC-32 appended as a comment, to detect edits."""
    checksum = b"%08x" % zlib.crc32(content)
    if file_format != "png":
        return content + _CHECKSUM_COMMENTS[file_format] % checksum
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", b"jaxcnn crc32\0" + checksum)
    return content[:-_PNG_END_BYTES] + chunk.getvalue() + content[-_PNG_END_BYTES:]


def _has_valid_checksum(content: bytes, file_format: str) -> bool:
    footer = content[-_PNG_END_BYTES:] if file_format == "png" else b""
    original = content[: -len(add_checksum(b"", file_format)) - len(footer)] + footer
    return add_checksum(original, file_format) == content


def is_generated_figure(path: str) -> bool:
    """Whether a file is a heat map, a figure or a contact sheet."""
    if not path.lower().endswith(".png"):
        return False
    try:
        with io.FileIO(path) as file:
            return path.endswith(HEAT_MAP_SUFFIX) or SIGNATURE.encode() in file.read(_PNG_HEAD_BYTES)
    except OSError:
        return False  # decoding will report it


def require_replaceable(path: Path, name: str) -> None:
    """Raise InputError unless `path` is absent, empty, or jaxcnn's own output. A figure must be unedited."""
    if not (path.exists() and (content := path.read_bytes())):
        return
    if SIGNATURE.encode() not in content:
        raise InputError(f"{path} exists, and is not something that jaxcnn drew. Choose another {name}.")
    file_format = path.suffix[1:].lower()
    if file_format in ("png", *_CHECKSUM_COMMENTS) and not _has_valid_checksum(content, file_format):
        raise InputError(f"{path} exists, and may have been edited. Delete it, or choose another {name}.")


def is_run(names: Collection[str]) -> bool:
    """Return whether a directory whose entries are `names` is a run directory."""
    return "run.json" in names and ("examples.npz" in names or "checkpoints" in names)


def is_result(path: Path) -> bool:
    """Return whether `path` is an export, or a command's output table, even if resaved by a spreadsheet."""
    if path.suffix == ".onnx":
        return True
    if path.suffix in (*_EXPORT_SUFFIXES, ".json"):
        return any(path.with_suffix(suffix).exists() for suffix in _EXPORT_SUFFIXES)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.readline(100)
    headings = " ".join([*split_words(start.decode("ascii", "ignore")), ""])
    output_headers = PREDICTION_COLUMNS, MULTI_LABEL_COLUMNS, EVALUATION_COLUMNS, AUDIT_COLUMNS
    prefixes = (" ".join([*split_words(" ".join(columns)), ""]) for columns in output_headers)
    return headings.startswith(tuple(prefixes))
