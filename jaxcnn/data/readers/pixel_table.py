"""Pixel tables: one image per row, with the labels in a column or in a second file."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxcnn.config.data_options import Options
from jaxcnn.data.contents import Examples, Labels, Problem, SourceContents, UnlabeledDataError
from jaxcnn.data.decoding import pixels
from jaxcnn.data.labels import normalize_label
from jaxcnn.data.readers import columns
from jaxcnn.data.readers.table import MIN_PIXEL_COUNT, Table, is_number, parse_numbers, read_tables
from jaxcnn.errors import InputError


def read_single_table(path: Path) -> Table:
    if len(tables := read_tables(path)) > 1:
        raise InputError(f"{path} has {len(tables)} non-empty sheets. Save each as a separate file.")
    return tables[0]


def read_pixel_table(table: Table, label_file: Path | None, split: str, options: Options) -> SourceContents:
    """Read `table`. If it has a label column, `label_file` is ignored unless it is `options.labels`."""
    table = table.promote_header() if table.header is None and _has_header(table) else table
    if (packed := find_packed_column(table)) is None:
        pixel_columns, label_columns = _partition_columns(table, label_file is not None, options)
        pixel_count = len(pixel_columns)
    else:
        pixel_columns, others = [packed], columns.find_unassigned_columns(table, options, packed)
        label_columns = columns.find_label_columns(table, options)
        if others and not label_columns:
            label_columns = columns.infer_label_columns(table, others, options)
        label_file = label_file if options.labels or not label_columns else None
        pixel_count = len(_split_packed_cell(table.get_row(-1)[packed]))
    shape = pixels.infer_flat_shape(pixel_count, options.height_width)
    if shape is None and label_file and not options.labels:
        return read_pixel_table(table, None, split, options)
    if shape is None:
        found = f"{table.width:,} columns" if packed is None else f"{pixel_count:,} pixels in a cell"
        raise InputError(
            f"{table.path} has {found}, which is neither a square image nor one with a label. For other "
            "shapes, pass the height and width as `size`."
        )
    if label_file:
        labels, label_source = _read_label_file(label_file, table, options), label_file.name
    elif label_columns:
        labels = columns.read_labels(table, label_columns, options)
        label_source = columns.describe_label_columns(table, label_columns)
    else:
        raise UnlabeledDataError(
            f"{table.path} has pixels but no labels. Add a column, or pass a file as `labels`."
        )

    values = table.to_array(pixel_columns) if packed is None else _unpack_column(table, packed, pixel_count)
    values = _check_range(values, table, pixel_columns, options)
    images, order = pixels.unflatten(values, shape, bool(options.column_major))
    names = [f"{table.path.name} line {number}" for number in table.line_numbers]
    examples = Examples(images, labels.values, names, str(table.path), columns.read_groups(table, options))
    splits = columns.split_examples(table, examples.mark_as_tabular(labels), split)
    layout = (
        f"{table.path.name} ({'a' if table.header else 'no'} header; {order}; labels from {label_source})"
    )
    problems = list(columns.suggest_group_columns(table, label_columns, options))
    if packed is None:
        problems += _report_ambiguities(table, label_columns, options)
    files = (table.path, label_file) if label_file else (table.path,)
    return SourceContents(splits, layout, problems=tuple(problems), files=files)


def find_packed_column(table: Table) -> int | None:
    """Return the index of the column that has a whole image in each cell, if any."""
    for column, cell in enumerate(table.get_row(-1) if table.width < 100 else []):
        if len(values := _split_packed_cell(cell)) >= MIN_PIXEL_COUNT and all(map(is_number, values)):
            return column
    return None


def _split_packed_cell(cell: str) -> list[str]:
    return re.findall(r"[^\s,;\[\]()]+", cell)


def _unpack_column(table: Table, column: int, pixel_count: int) -> np.ndarray:
    """Parse a packed column into shape (rows, pixel_count)."""
    import pyarrow.compute as pc

    cells = table.cells.column(column)
    for separator in set(",;[]()").intersection(table.get_row(0)[column]):
        cells = pc.replace_substring(cells, separator, " ")
    rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(cells))
    values = parse_numbers(pc.list_flatten(rows))
    if values is not None and set(pc.list_value_length(rows).to_pylist()) == {pixel_count}:
        return values.reshape(-1, pixel_count)
    split_cells = enumerate(map(_split_packed_cell, table.get_column(column)))
    invalid_rows = (i for i, row in split_cells if len(row) != pixel_count or not all(map(is_number, row)))
    location = columns.describe_cell(table, next(invalid_rows, 0), column)
    raise InputError(f"{location} does not contain {pixel_count:,} numbers.")


def _report_ambiguities(table: Table, label_columns: list[int], options: Options) -> Iterator[Problem]:
    """Warn where the default interpretation was used but another is plausible."""
    if table.header and table.width <= 257 and all(map(is_number, table.header)):
        message = f"The first row of {table.path} is consecutive, so it was read as a header, not an image."
        yield Problem("ambiguous", message)
    last = table.width - 1
    if len(label_columns) == 1 and label_columns != [last] and not columns.find_label_columns(table, options):
        class_count, last_count = (len(set(table.get_column(i))) for i in (label_columns[0], last))
        if 1 < last_count <= class_count / 2:
            yield Problem(
                "ambiguous",
                f"The first and last columns of {table.path} both vary, so the first was read as the labels. "
                "The last has far fewer values; if it contains the labels, pass `label_column='last'`.",
            )


def _has_header(table: Table) -> bool:
    """Whether the first row is mostly text, or the consecutive column numbers that pandas writes."""
    cells = table.get_row(0)
    if (packed := find_packed_column(table)) is not None:
        return len(_split_packed_cell(cells[packed])) < MIN_PIXEL_COUNT
    numbers = [cell for cell in cells if is_number(cell)]
    if 2 * (len(cells) - len(numbers) - cells.count("")) > len(cells):
        return True
    candidates = [numbers]
    candidates += [numbers[1:]] if numbers[:1] == ["0"] else []  # pandas names an unnamed label column "0"
    candidates += [numbers[:-1]] if numbers[-1:] == ["0"] else []
    return any(
        len(sequence) > 3 and sequence == list(map(str, range(start, start + len(sequence))))
        for sequence in candidates
        for start in (0, 1)
    )


def _partition_columns(table: Table, has_label_file: bool, options: Options) -> tuple[list[int], list[int]]:
    """Return the pixel columns and the label columns, such that the pixel count fits an image shape."""
    label_columns = [] if has_label_file else columns.find_label_columns(table, options)
    remaining = columns.find_unassigned_columns(table, options, *label_columns)
    needs_label = not label_columns and not has_label_file

    def fits_image(pixel_count: int) -> bool:
        return pixels.infer_flat_shape(pixel_count, options.height_width) is not None

    series = _find_numbered_series(table, remaining)
    if fits_image(len(series)):
        if needs_label and (others := sorted(set(remaining) - set(series))):
            label_columns = columns.infer_label_columns(table, others, options)
        return series, label_columns

    count = len(remaining) - needs_label
    if not fits_image(count) and fits_image(count - 1) and columns.has_unique_integers(table, remaining[0]):
        del remaining[0]  # a row index
    if needs_label and fits_image(len(remaining) - 1):
        label_columns = [_select_label_column(table, remaining[0], remaining[-1])]
        remaining.remove(label_columns[0])
    return remaining, label_columns


def _find_numbered_series(table: Table, candidates: list[int]) -> list[int]:
    """Find the columns whose headers differ only in a number, ordered by it: "pixel2" before "pixel10"."""
    series: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for column in candidates:
        if table.header and (match := re.fullmatch(r"(\D*)(\d{1,9})(\D*)", table.header[column])):
            series.setdefault((match[1], match[3]), []).append((int(match[2]), column))
    longest = max([[], *series.values()], key=len)
    is_majority = 2 * len(longest) > len(candidates)  # r0, g0, b0, r1... are three series, but one image
    return [column for _, column in sorted(longest)] if is_majority else []


def _select_label_column(table: Table, first: int, last: int) -> int:
    """Select `first`, unless only `last` is text, or only `first` is constant, like many corner pixels."""
    first_values, last_values = (set(map(normalize_label, table.get_column(i))) for i in (first, last))
    if all(map(is_number, first_values)) and not any(map(is_number, last_values)):
        return last
    return last if len(first_values) == 1 < len(last_values) else first


def _check_range(values: np.ndarray, table: Table, pixel_columns: list[int], options: Options) -> np.ndarray:
    if options.intensity or values.max() <= 1:
        values = values.astype(np.float32)  # text has no dtype, and these are not 8-bit pixels
    if not options.intensity and (values.min() < 0 or values.max() > 255):
        row, pixel = np.argwhere((values < 0) | (values > 255))[0].tolist()
        column = pixel_columns[min(pixel, len(pixel_columns) - 1)]  # a packed table has one pixel column
        raise InputError(
            f"{table.format_location(row)}: column {column + 1} contains {values[row, pixel]:g}, outside "
            "0-255. If that is correct, pass the values of black and white as `intensity`."
        )
    return values


def _read_label_file(path: Path, images: Table, options: Options) -> Labels:
    """Read a table that has one row for each row of `images`."""
    table = read_single_table(path)
    while len(table) > len(images) + 1 and _has_text_above_numbers(table):
        table = table.skip_rows(1)  # a title, which `read_tables` cannot detect in a single column
    if table.header is None and _has_label_header(table, images):
        table = table.promote_header()
    if len(table) != len(images):
        location = max(table, images, key=len).format_location(min(len(table), len(images)))
        header = f" under the header {table.header[-1]!r}" if table.header else ""
        raise InputError(
            f"{images.path} has {len(images):,} images but {path} has {len(table):,} labels{header}: "
            f"{location} has no matching row."
        )

    others = sorted(set(range(table.width)).difference(columns.find_index_columns(table)))
    if len(others) == 2 and columns.has_unique_integers(table, others[0]):
        del others[0]
    indices = columns.find_label_columns(table, options) or columns.infer_label_columns(
        table, others, options
    )
    labels = columns.read_labels(table, indices, options)
    if labels.columns and isinstance(labels.values[0], str) and not options.multi_label:
        return columns.read_labels(table, indices, options, use_header=False)  # one-hot classes are numbered
    return labels


def _has_text_above_numbers(table: Table) -> bool:
    return not is_number(table.get_row(0)[-1]) and is_number(table.get_row(-1)[-1])


def _has_label_header(table: Table, images: Table) -> bool:
    first_row = table.get_row(0)
    if _has_text_above_numbers(table) or not first_row[0] or any(map(columns.is_label_header, first_row)):
        return True
    if len(table) != len(images) + 1:
        return False
    if is_number(first_row[-1]):  # pandas' column numbers look like labels, so require a header in `images`
        return images.header is not None and first_row[-1] in ("0", str(table.width - 1))
    return table.get_column(table.width - 1).count(first_row[-1]) == 1
