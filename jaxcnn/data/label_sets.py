"""Infer whether a dataset is single-label or multi-label, and split cells into label sets."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from jaxcnn.data.contents import Examples, Label, Problem, SourceContents
from jaxcnn.data.labels import normalize_label
from jaxcnn.data.names import sort_naturally
from jaxcnn.errors import InputError

# In order of precedence: the first that occurs in a column is its separator, and the rest are part of names.
_PIPE_OR_SEMICOLON, _COMMA, _SPACE = _SEPARATORS = "[|;]", ",", r"\s"
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"]+)""")
_NEGATIONS = {"no", "not", "non", "without"}

LabelSets = dict[str, tuple[str, ...]]  # cell -> labels


def resolve_label_sets(
    contents: SourceContents, multi_label: bool | None, classes: Sequence[str] | None
) -> SourceContents:
    """Convert all labels to names, or all to label sets. `multi_label=None` infers which."""
    distinct = set().union(*(examples.labels for examples in contents.splits.values()))
    cells, sets = {x for x in distinct if isinstance(x, str)}, {x for x in distinct if isinstance(x, tuple)}
    if sets:
        _check_one_hot(contents, sets, multi_label, has_known_classes=classes is not None)
        return _convert_to_label_sets(contents, {cell: (cell,) for cell in cells})
    is_text = all(examples.is_tabular and not examples.columns for examples in contents.splits.values())
    known_classes = set(map(str, classes or contents.classes or ()))
    known_classes |= {name for examples in contents.splits.values() for name in examples.columns or ()}
    if multi_label:
        return _convert_to_label_sets(contents, _split_cells(cells, known_classes)[0])
    if multi_label is None and is_text:
        label_sets, separator = _split_cells(cells, known_classes)
        if classes is not None:
            if not cells <= known_classes and known_classes.issuperset(itertools.chain(*label_sets.values())):
                return _convert_to_label_sets(contents, label_sets)
        elif _is_multi_label(label_sets, separator, next(iter(contents.splits.values())).location):
            return _convert_to_label_sets(contents, label_sets, is_inferred=separator in (_COMMA, _SPACE))
    splits = {name: _normalize_labels(examples) for name, examples in contents.splits.items()}
    return replace(contents, splits=splits)


def _split_cells(cells: Collection[str], known_classes: Collection[str] = ()) -> tuple[LabelSets, str | None]:
    """Return each cell's labels, and the separator. A cell in `known_classes` is not split."""
    unsplit: LabelSets = {cell: (cell,) if cell else () for cell in {"", *known_classes} if cell in cells}
    others = [cell for cell in cells if cell not in unsplit]
    separator = next((regex for regex in _SEPARATORS if any(re.search(regex, cell) for cell in others)), None)
    if others and all(cell[0] + cell[-1] == "[]" for cell in others):  # as pandas writes a list
        rows = [list(map("".join, _LIST_ITEM.findall(cell[1:-1]))) for cell in others]
        separator = _PIPE_OR_SEMICOLON
    else:
        rows = [re.split(separator, cell) if separator else [cell] for cell in others]
    rows = [[normalize_label(token) for token in row if token.strip()] for row in rows]
    if len(set(map(len, rows))) == 1 < len(rows[0]) and set(itertools.chain(*rows)) == {"0", "1"}:
        rows = [[str(index) for index, bit in enumerate(row) if bit == "1"] for row in rows]  # multi-hot
    elif separator == _SPACE:
        bigrams = (
            _collect_bigrams(map(str.split, known_classes)) if known_classes else _find_collocations(rows)
        )
        rows = [_join_collocations(row, bigrams) for row in rows]
    return unsplit | dict(zip(others, map(tuple, rows), strict=True)), separator


def _is_multi_label(label_sets: LabelSets, separator: str | None, source_name: str) -> bool:
    """Whether the cells are combinations of recurring labels. Raises InputError if that is ambiguous."""
    sets = set(map(frozenset, label_sets.values())) - {frozenset()}
    label_counts = Counter(itertools.chain(*sets))
    combinations = [labels for labels in sets if len(labels) > 1]
    reused = [labels for labels in combinations if all(label_counts[label] > 1 for label in labels)]
    is_nested = any(
        frozenset([label]) in sets or labels - {label} in sets for labels in combinations for label in labels
    )
    lengths_vary = len(set(map(len, combinations))) > 1
    if separator == _PIPE_OR_SEMICOLON:
        is_likely = is_nested or len(combinations) > 1
        is_certain = is_nested or (bool(reused) and lengths_vary)
    else:  # names have spaces and commas too: "golden retriever", "sea lion", "no mask"
        mostly_reused = 2 * len(reused) >= len(combinations) > 0
        if separator == _COMMA:
            is_likely = mostly_reused or is_nested
        else:
            is_likely = mostly_reused and (is_nested or lengths_vary)
        is_certain = (
            is_nested
            and len(reused) >= 0.9 * len(combinations)
            and 2 * len(set().union(*reused)) > len(label_counts)
            and _NEGATIONS.isdisjoint(map(str.casefold, label_counts))
        )
    if is_likely and not is_certain:
        ambiguous_sets = reused or combinations
        examples = sorted(cell for cell, labels in label_sets.items() if frozenset(labels) in ambiguous_sets)
        raise InputError(
            f"In {source_name}, a label such as {' or '.join(map(repr, examples[:2]))} "
            "could be one class, or several labels. Pass `multi_label=True` or `multi_label=False`."
        )
    return is_certain


def _find_collocations(cells: list[list[str]]) -> set[tuple[str, str]]:
    """Find the bigrams whose words occur only together, such as ("golden", "retriever")."""
    successors, predecessors = defaultdict(set), defaultdict(set)
    for first, second in _collect_bigrams(["", *words, ""] for words in cells):
        successors[first].add(second)
        predecessors[second].add(first)
    pairs = (pair for pair in _collect_bigrams(cells) if not "".join(pair).isdecimal())
    return {pair for pair in pairs if len(successors[pair[0]]) == len(predecessors[pair[1]]) == 1}


def _collect_bigrams(cells: Iterable[list[str]]) -> set[tuple[str, str]]:
    return {pair for words in cells for pair in itertools.pairwise(words)}


def _join_collocations(words: list[str], collocations: set[tuple[str, str]]) -> list[str]:
    phrases = words[:1]
    for pair in itertools.pairwise(words):
        phrases.append(f"{phrases.pop()} {pair[1]}" if pair in collocations else pair[1])
    return phrases


def _check_one_hot(
    contents: SourceContents, sets: set[tuple[str, ...]], multi_label: bool | None, *, has_known_classes: bool
) -> None:
    if multi_label or (multi_label is None and (has_known_classes or max(map(len, sets)) > 1)):
        return
    for examples in contents.splits.values():
        for row, labels in enumerate(examples.labels):
            if isinstance(labels, tuple) and len(labels) != 1:
                hint = "Fix it, or pass `multi_label=True`." if multi_label is None else "Expected 1."
                raise InputError(
                    f"{examples.location}: row {row} of the labels is not one-hot, since "
                    f"{examples.names[row]} has {len(labels) or 'no'} labels. {hint}"
                )


def _convert_to_label_sets(
    contents: SourceContents, label_sets: LabelSets, *, is_inferred: bool = False
) -> SourceContents:
    def to_label_set(label: Label) -> tuple[str, ...]:
        return label_sets[label] if isinstance(label, str) else label

    splits, problems = {}, []
    for name, examples in contents.splits.items():
        splits[name] = replace(examples, labels=list(map(to_label_set, examples.labels)))
        if not any(splits[name].labels):
            raise InputError(f"No image of {examples.location} has a label.")
    if is_inferred:
        cell = min(cell for cell, labels in label_sets.items() if len(labels) > 1)
        label_count = len(label_sets[cell])
        message = f"{cell!r} is read as {label_count} labels. If it is one class, pass `multi_label=False`."
        problems.append(Problem("ambiguous", message))
    columns = next(iter(splits.values())).columns
    return replace(
        contents,
        splits=splits,
        layout=f"{contents.layout}; multi-label",
        classes=contents.classes or (columns and sort_naturally(columns)),
        problems=(*contents.problems, *problems),
    )


def _normalize_labels(examples: Examples) -> Examples:
    if not examples.is_tabular or examples.columns:
        return examples
    names = {cell: normalize_label(str(cell)) for cell in set(examples.labels)}
    if "" in names:
        raise InputError(
            f"In {examples.location}, the label of {examples.names[examples.labels.index('')]} is empty. "
            "Give it a class, or pass `multi_label=True` if an image may have any number of labels."
        )
    return replace(examples, labels=[names[cell] for cell in examples.labels])
