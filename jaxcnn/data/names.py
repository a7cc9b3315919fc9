"""Names of files, classes and splits: normalization, sorting, parsing and formatting."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

SPLITS = ("train", "validation", "test")
# The last line's formats cannot be read. They count as images so that they are reported, not ignored.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif"),
    *(".jxl", ".dcm", ".dicom", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
)

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "t10k"], "test"),
}
_NUMBERS = re.compile(r"(\d{1,100})")
_FILLER_WORDS = {"set", "data", "dataset", "split", "images", "image", "imgs", "img", "dir", "folder", "list"}


def normalize_nfc(name: str) -> str:
    """Return the NFC form of `name`: macOS and Linux store accented letters differently."""
    return unicodedata.normalize("NFC", name)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts "2" before "10" and "apple" before "Banana"."""
    parts: list[Any] = _NUMBERS.split(normalize_nfc(name).casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def sort_naturally(names: Iterable[str]) -> tuple[str, ...]:
    names = set(names)
    if all(re.fullmatch(r"-?\d{1,100}", name) for name in names):
        return tuple(sorted(names, key=lambda name: (int(name), name)))
    return tuple(sorted(names, key=natural_key))


def make_names_unique(classes: Sequence[str]) -> tuple[str, ...]:
    """Prefix each name with its index if any is repeated, as "crane" is in ImageNet."""
    names = tuple(map(normalize_nfc, classes))
    return names if len(set(names)) == len(names) else tuple(f"{i} {name}" for i, name in enumerate(names))


def get_stem(path: str) -> str:
    """`Path(path).stem`, in a tenth of the time."""
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] or name


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a name such as "csvTrainImages" or "x_train.csv"."""
    return [word.lower() for word in re.findall(r"t10k|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def find_split_in_name(name: str) -> str | None:
    """Return the split that a name such as "mnist_train.csv" mentions, if it mentions exactly one."""
    mentioned = {_SPLIT_WORDS[word] for word in split_words(name) if word in _SPLIT_WORDS}
    if mentioned == {"train", "validation"} and re.search(r"(?i)train[ _&+-]*(and[ _-]*)?val", name):
        return "train"  # as "trainval" is
    return mentioned.pop() if len(mentioned) == 1 else None


def parse_split_name(name: str) -> str | None:
    """Return the split that the whole `name` denotes: "Test" and "test_set" do, "test tube" does not."""
    words = [word for word in split_words(name) if word not in _FILLER_WORDS]
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def is_subject_id(name: str, distinct_count: int) -> bool:
    """Whether a column or directory level with a subject's `name` identifies subjects, and not a category."""
    return distinct_count >= 10 or bool({"patient", "subject", "participant", "id"} & set(split_words(name)))


def format_truncated_list(items: Sequence[object], *, max_items: int = 5, separator: str = ", ") -> str:
    """Join the first `max_items` of `items` with `separator`, followed by the count of the rest."""
    shown = separator.join(map(str, items[:max_items]))
    return shown if len(items) <= max_items else f"{shown}{separator}and {len(items) - max_items:,} more"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
