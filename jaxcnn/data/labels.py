"""Normalize raw labels, and map them to class names and class indices."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from jaxcnn.data.contents import Examples, Labels, SourceContents
from jaxcnn.data.limits import MAX_CLASSES, MAX_LABEL_VALUES, require_within_limit
from jaxcnn.data.names import format_truncated_list, normalize_nfc, sort_naturally, split_words
from jaxcnn.errors import InputError

_INTEGRAL_FLOAT = re.compile(r"[+-]?\d+[.,]0*|[+-]?\d([.,]\d+)?[eE][+-]\d\d")
_QUANTITY = re.compile(r"[$€£]?[+-]?\d[\d.,]*([eE][+-]?\d+)? ?[^\d\s]{0,3}")
_QUANTITY_WORDS = {
    *("age", "count", "price", "weight", "mass", "height"),
    *("length", "area", "angle", "score", "temperature"),
}
_MAX_ORDINAL_CLASSES = 20  # up to this many distinct numbers, such as ratings, are always classes

REGRESSION_HINT = "Predicting a continuous value is regression, and jaxcnn only classifies."


def normalize_label(cell: str) -> str:
    """Return a label's canonical text: "3.0" and NumPy's "3.000e+00" become "3"."""
    cell = normalize_nfc(cell.strip())
    if not cell.isascii() and cell.isdecimal():
        cell = unicodedata.normalize("NFKC", cell)  # full-width digits
    if _INTEGRAL_FLOAT.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return cell


def parse_label_array(values: Any, source_name: str) -> Labels:
    """Parse numbers or strings of shape (N,) or (N, 1), 0/1 rows of shape (N, K), or N lists of names."""
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == "O":
        if all(map(_is_list_of_names, values)) and {len(names) for names in values} != {1}:
            return Labels([tuple(map(normalize_label, names)) for names in values])
        if len({len(row) if isinstance(row, list | tuple) else -1 for row in values}) > 1:
            raise InputError(f"{source_name}: the rows of labels differ in length. Pass names or 0/1 rows.")
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] > 1:
        return parse_multi_hot(labels, tuple(map(str, range(labels.shape[1]))), source_name)
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] else labels
    if labels.ndim != 1:
        raise InputError(f"{source_name}: the labels have shape {labels.shape}, not (N,), (N, 1) or (N, K).")
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    labels = labels.astype(str) if labels.dtype == object else labels
    distinct, inverse = np.unique(labels, return_inverse=True)
    names = [normalize_label(str(label)) for label in distinct.tolist()]
    for index, name in enumerate(names):
        is_fraction = labels.dtype.kind == "f" and not float(distinct[index]).is_integer()
        if is_fraction or name in ("", "nan", "None", "<NA>"):
            hint = f" {REGRESSION_HINT}" if is_fraction and name != "nan" else ""
            row = np.argmax(inverse == index)
            raise InputError(f"{source_name}: label {row} is {name!r}, not an integer or a class name.{hint}")
    return Labels([names[index] for index in inverse.tolist()])


def parse_multi_hot(rows: np.ndarray, columns: tuple[str, ...], source_name: str) -> Labels:
    """Convert 0/1 rows of shape (N, len(columns)) to names if all are one-hot, otherwise to label sets."""
    if not (is_binary := np.isin(rows, (0, 1)).all(axis=1)).all():
        raise InputError(
            f"{source_name}: row {np.argmin(is_binary)} of the labels is neither one-hot nor multi-hot. "
            "Each value must be 0 or 1; soft labels and regression are not supported."
        )
    names = np.array(columns, object)
    if (rows.sum(axis=1) == 1).all():
        return Labels(names[rows.argmax(axis=1)].tolist(), columns)
    return Labels([tuple(names[row]) for row in rows.astype(bool)], columns)


def list_label_pairs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the example index and class index of every label, for `labels` of shape (N,) or (N, K)."""
    examples, classes = (np.arange(len(labels)), labels) if labels.ndim == 1 else np.nonzero(labels)
    return examples, classes


def is_continuous(names: Sequence[str], header: str = "") -> bool:
    """Whether `names` are a regression target. Numeric class IDs recur, or form a dense range."""
    counts = Counter(names)
    numbers = [name for name in counts if _QUANTITY.fullmatch(name)]
    if len(numbers) <= _MAX_ORDINAL_CLASSES or len(numbers) < 0.9 * len(counts):
        return False
    tokens = split_words(header)
    if _QUANTITY_WORDS.intersection(tokens) and not {"class", "group", "id", "label"}.intersection(tokens):
        return True
    integers = [int(name) for name in numbers if name.isdecimal()]
    is_dense_range = len(integers) == len(numbers) and len(integers) > 0.9 * (max(integers) - min(integers))
    return not is_dense_range and 2 * sum(counts[name] == 1 for name in numbers) > len(numbers)


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(name, str) for name in value)


def resolve_class_names(contents: SourceContents, requested: Sequence[str] | None) -> tuple[str, ...]:
    if requested is not None:
        names = tuple(normalize_nfc(str(name)) for name in requested)
        if repeated := [name for name, frequency in Counter(names).items() if frequency > 1]:
            raise InputError(
                f"Class names must differ, but these are repeated: {format_truncated_list(repeated)}."
            )
        return names
    train = contents.splits["train"]
    names = contents.classes or sort_naturally(_flatten_labels(train))
    require_within_limit(MAX_CLASSES, len(names), "classes", train.location)
    if not (contents.classes or _has_label_sets(train)) and len(names) == len(train.labels) > 100:
        raise InputError(
            f"Every image in {train.location} has a label of its own, so these are names or row numbers, not "
            f"classes. The data was read as: {contents.layout}."
        )
    return names


def encode_labels(examples: Examples, classes: tuple[str, ...], named_by_caller: bool) -> np.ndarray:
    """Return class indices of shape (N,), or multi-hot rows of shape (N, len(classes)).

    Labels match by name. If `named_by_caller`, an array's integers are indices into non-numeric `classes`.
    """
    has_text_classes = named_by_caller and not any(name.lstrip("-").isdigit() for name in classes)
    if has_text_classes and examples.has_integer_labels:
        classes = tuple(map(str, range(len(classes))))
    used_names = set(_flatten_labels(examples))
    spellings = match_zero_padding(used_names, classes)
    class_to_index = {name: index for index, name in enumerate(classes)}
    name_to_index = {
        name: class_to_index[match] for name, match in spellings.items() if match in class_to_index
    }
    if unknown := sorted(used_names - set(name_to_index)):
        raise InputError(
            f"{examples.location} has images of {format_truncated_list(list(map(repr, unknown)))}, but the "
            f"classes are {format_truncated_list(list(map(repr, classes)), max_items=10)}. Rename or remove "
            "the unknown class, or train with images of it."
        )
    indices = np.fromiter(map(name_to_index.__getitem__, _flatten_labels(examples)), np.int32)
    if not _has_label_sets(examples):
        return indices
    example_count = len(examples.labels)
    value_count = example_count * len(classes)
    require_within_limit(MAX_LABEL_VALUES, value_count, "pairs of an image and a label", examples.location)
    multi_hot = np.zeros((example_count, len(classes)), np.uint8)
    multi_hot[np.repeat(np.arange(example_count), list(map(len, examples.labels))), indices] = 1
    return multi_hot


def match_zero_padding(names: Iterable[str], classes: Iterable[str]) -> dict[str, str]:
    """Map each name to its zero-padded form in `classes`: a table's 7 matches the directory 00007."""
    classes = set(classes)
    unpadded = {name.lstrip("0"): name for name in classes if name.isdecimal()}
    if len(unpadded) < sum(name.isdecimal() for name in classes):
        unpadded = {}
    return {name: unpadded.get(name.lstrip("0"), name) if name.isdecimal() else name for name in names}


def is_one_to_one(pairs: Collection[tuple[object, object]]) -> bool:
    """Whether the distinct `pairs` form a bijection, so that two labelings differ only in their names."""
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def _has_label_sets(examples: Examples) -> bool:
    return isinstance(examples.labels[0], tuple)


def _flatten_labels(examples: Examples) -> Iterable[str]:
    return itertools.chain.from_iterable(x if isinstance(x, tuple) else (x,) for x in examples.labels)
