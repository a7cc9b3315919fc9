import gzip
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise, generate_smooth_image, get_class_names, save_image

IMAGES = generate_noise(12, 4, 4, 1)
IMAGES[:, 0, 0] = 0  # a blank corner, as in handwriting
PIXELS = IMAGES.reshape(12, 16)
LABELS = np.arange(12) * 5 % 3 + 1


def write_csv(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return path


def assert_loads_sample(source, labels=LABELS, **options):
    dataset = data.load(source, hold_out=0, **options)
    assert_array_equal(dataset.train.images, IMAGES)
    assert get_class_names(dataset) == list(map(str, labels))
    return dataset


@given(
    separator=st.sampled_from([",", ";", "\t", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    label_index=st.sampled_from([0, 16]),
    labels=st.sampled_from(
        [LABELS, LABELS - 1, LABELS * 10, np.array(["cat", "été", "big dog"])[LABELS - 1]]
    ),
    number=st.sampled_from(["{}", "{}.0", "{:.18e}", "{:.2E}", '"{}"']),
    header=st.booleans(),
    title=st.sampled_from([None, "Digits, scanned in 2024", "padded"]),
    row_numbers=st.sampled_from([None, 0, 1]),
    blank=st.sampled_from([None, "", "padded"]),
)
def test_csv_dialects_read_identically(
    separator, newline, encoding, label_index, labels, number, header, title, row_numbers, blank
):
    rows = [[number.format(value) for value in row] for row in PIXELS.tolist()]
    for row, label in zip(rows, labels.tolist(), strict=True):
        row.insert(label_index, label if isinstance(label, str) else number.format(label))
    if header:
        rows.insert(0, [f"pixel{column}" for column in range(16)])
        rows[0].insert(label_index, "Label")
    if row_numbers is not None:
        for count, row in enumerate(rows, row_numbers - header):
            row.insert(0, "" if count < row_numbers else str(count))
    padding = separator * (len(rows[0]) - 1)
    lines = [separator.join(row) for row in rows]
    if blank is not None:
        lines[5:5] = [blank and padding]
        lines.append(blank and padding)
    if title:
        lines.insert(0, "Digits" + padding if title == "padded" else title)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "a.csv").write_bytes(newline.join(lines).encode(encoding))
        assert_loads_sample(Path(directory, "a.csv"), labels)


def make_frame(**columns):
    return pd.DataFrame(PIXELS).assign(**columns)


WRITERS = {
    "pandas": lambda path: make_frame(label=LABELS).to_csv(path),
    "pandas, no index": lambda path: make_frame(label=LABELS).to_csv(path, index=False),
    "pandas, shuffled index": lambda path: (
        make_frame(y=LABELS).set_index(np.arange(12) * 7 % 12).to_csv(path)
    ),
    "pandas, index alone": lambda path: make_frame(y=LABELS).to_csv(path, header=False),
    "pandas, unnamed": lambda path: pd.DataFrame(np.c_[LABELS, PIXELS]).to_csv(path),
    "pandas, joined": lambda path: pd.concat([pd.Series(LABELS), make_frame()], axis=1).to_csv(
        path, index=False
    ),
    "pandas, twice": lambda path: (make_frame(y=LABELS).to_csv(path), pd.read_csv(path).to_csv(path)),
    "decimal commas": lambda path: (
        (make_frame() / 255).assign(y=LABELS * 1.0).to_csv(path, sep=";", decimal=",")
    ),
    "label inside": lambda path: make_frame(y=LABELS)[[*range(8), "y", *range(8, 16)]].to_csv(path),
    "sorted by name": lambda path: (
        make_frame().add_prefix("px").assign(y=LABELS).sort_index(axis=1).to_csv(path)
    ),
    "extra columns": lambda path: make_frame(y=LABELS, note="two\nlines, quoted", weight=0.5).to_csv(path),
    "empty last columns": lambda path: (
        pd.DataFrame(np.c_[LABELS, PIXELS]).assign(a="", b="").to_csv(path, header=False, index=False)
    ),
    "R": lambda path: make_frame(y=LABELS).add_prefix("V").to_csv(path, index_label=False, quoting=2),
    "NumPy": lambda path: np.savetxt(path, np.c_[LABELS, PIXELS]),
    "NumPy, header": lambda path: np.savetxt(
        path, np.c_[PIXELS, LABELS], delimiter=",", header="p," * 16 + "y"
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_pandas_r_and_numpy_exports(writer):
    WRITERS[writer]("a.csv")
    assert_loads_sample("a.csv")


def test_gzipped_csv():
    Path("a.csv.gz").write_bytes(gzip.compress(Path(write_csv("a.csv", np.c_[LABELS, PIXELS])).read_bytes()))
    assert_loads_sample("a.csv.gz")


@pytest.mark.parametrize("labels", [LABELS, LABELS - 1, np.array(["x", "y", "z z"])[LABELS - 1]])
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("index", [False, True])
def test_separate_label_file(labels, header, index):
    Path("set").mkdir()
    make_frame().to_csv("set/X_train.csv", header=header, index=index)
    pd.Series(labels).to_csv("set/y_train.csv", header=header, index=index)
    assert_loads_sample("set", labels)
    assert_loads_sample("set/X_train.csv", labels)


def test_one_hot_label_file():
    write_csv("a.csv", PIXELS)
    dataset = data.load(
        "a.csv", labels=write_csv("answers.csv", np.eye(3, dtype=int)[LABELS - 1]), hold_out=0
    )
    assert_array_equal(dataset.train.labels, LABELS - 1)


def test_label_column_defaults_to_first_unless_constant():
    assert "last column" in assert_loads_sample(write_csv("a.csv", np.c_[PIXELS, LABELS])).layout
    assert "first column" in assert_loads_sample(write_csv("a.csv", np.c_[LABELS, PIXELS])).layout
    write_csv("a.csv", np.c_[PIXELS[:, ::-1], LABELS])
    assert "first column" in data.load("a.csv").layout
    for column in ("last", 17):
        assert data.load("a.csv", label_column=column).classes == ("1", "2", "3")


def test_label_column_is_outside_numbered_series():
    pd.DataFrame(PIXELS[:, ::-1]).add_prefix("px").assign(letter=LABELS).to_csv("a.csv", index=False)
    assert data.load("a.csv").classes == ("1", "2", "3")


def test_ambiguous_header_and_label_column_warn(capsys):
    data.load(write_csv("a.csv", np.c_[PIXELS[:, ::-1], LABELS]))
    assert "`label_column='last'`" in capsys.readouterr().err
    assert_loads_sample(write_csv("a.csv", [range(17), *np.c_[LABELS, PIXELS]]))
    assert "read as a header" in capsys.readouterr().err


def test_label_column_overrides_sibling_label_file():
    write_csv("labels.csv", [["cat"], ["dog"]])
    assert_loads_sample(write_csv("a.csv", np.c_[LABELS, PIXELS]))


def test_consecutive_labels_are_not_a_row_index():
    assert_loads_sample(write_csv("a.csv", np.c_[np.arange(12), PIXELS]), range(12))


def test_kaggle_directory_layout(capsys):
    write_csv("set/train.csv", np.c_[LABELS, PIXELS])
    write_csv("set/test.csv", PIXELS)
    write_csv("set/sample_submission.csv", [["ImageId", "Label"], [1, 0]])
    assert assert_loads_sample("set").test is None
    assert "test.csv, which has no labels" in capsys.readouterr().err
    write_csv("set/test.csv", np.c_[LABELS, PIXELS][1:3])
    assert get_class_names(assert_loads_sample("set"), "test") == ["3", "2"]


def test_split_and_group_columns():
    make_frame(label=LABELS, Split=["train"] * 9 + ["Test"] * 3, patient=np.arange(12) // 3).to_csv("a.csv")
    dataset = data.load("a.csv", group="patient", hold_out=0.3)
    assert_array_equal(dataset.test.images, IMAGES[9:])
    assert (len(set(dataset.validation.groups)), len(dataset.validation)) == (1, 3)


def test_column_major_is_saved_and_does_not_transpose_image_files():
    write_csv("a.csv", np.c_[LABELS, IMAGES.swapaxes(1, 2).reshape(12, 16)])
    trained = assert_loads_sample("a.csv", column_major=True)
    assert_loads_sample("a.csv", preprocessing=trained.preprocessing.to_json(), classes=trained.classes)
    assert_array_equal(data.load(**trained.origin).train.images, IMAGES)
    assert_array_equal(trained.preprocessing.read([save_image("a.png", IMAGES[0, ..., 0])]), IMAGES[:1])


def test_ahcd_file_names_imply_column_major():
    images = generate_noise(12, 32, 32, 1)
    write_csv("set/csvTrainImages 13440x1024.csv", images.swapaxes(1, 2).reshape(12, -1))
    write_csv("set/csvTrainLabel 13440x1.csv", LABELS[:, None])
    assert_array_equal(data.load("set", hold_out=0).train.images, images)
    assert_array_equal(data.load("set", hold_out=0, column_major=False).train.images, images.swapaxes(1, 2))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["triples", "planes"])
def test_non_square_color_images(axes):
    images = np.array([generate_smooth_image(12, 20, seed) for seed in range(12)])
    write_csv("a.csv", np.c_[LABELS, images.transpose(axes).reshape(12, -1)])
    assert_array_equal(data.load("a.csv", size=(12, 20), hold_out=0).train.images, images)
    with pytest.raises(InputError, match=r"721 columns.*`size`"):
        data.load("a.csv")


@pytest.mark.parametrize("line", [1, 5, 12])
@pytest.mark.parametrize(
    ("cells", "replacement", "message"),
    [
        (slice(9, None), [], "9 cells, where most rows have 17"),
        (slice(3, 3), [7], "18 cells"),
        (slice(3, 4), [""], "column 4 is empty"),
        (slice(3, 4), ["nan"], "column 4 contains 'nan'"),
        (slice(3, 4), ["12O"], "column 4 contains '12O'"),
        (slice(3, 4), [256], "column 4 contains 256"),
        (slice(0, 1), [""], "the first column is empty"),
    ],
)
def test_invalid_row_error_names_file_and_line(line, cells, replacement, message):
    rows = np.c_[LABELS, PIXELS].tolist()
    rows[line - 1][cells] = replacement
    with pytest.raises(InputError, match=f"a.csv, line {line + 1}: {message}"):
        data.load(write_csv("a.csv", [[], *rows]))


@pytest.mark.parametrize(("count", "location"), [(11, "images.csv, line 12"), (13, "labels.csv, line 13")])
def test_label_count_mismatch_raises(count, location):
    write_csv("set/images.csv", PIXELS)
    write_csv("set/labels.csv", np.arange(count)[:, None] % 3)
    with pytest.raises(InputError, match=f"12 images but .* {count} labels.*{location}"):
        data.load("set")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"label,a,b,c,d\n", "no rows"),
        ("1,2,3,4,5\n".encode("utf-16"), "UTF-8"),
        (b"1,2,3,4\n5,6,7,8\n", "no labels"),
        (b"0.37,2,3,4,5\n0.5,6,7,8,9\n", "not a class"),
        (b"0," * 1_000_001, "limit is 1,000,000"),
        (b"".join(b"%d,2,3,4,5\n" % row for row in range(200)), "row numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_pixel_table_raises(content, message):
    Path("a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        data.load("a.csv")


def test_12_bit_and_binary_pixel_ranges():
    assert_loads_sample(write_csv("a.csv", np.c_[LABELS, PIXELS.astype(int) * 16]), intensity=(0, 4080))
    binary = data.load(write_csv("a.csv", np.c_[LABELS, PIXELS // 128]), hold_out=0)
    assert_array_equal(binary.train.images, IMAGES // 128 * 255)


@pytest.mark.parametrize("cell", [" ".join, ",".join, lambda pixels: f"[{', '.join(pixels)}]"])
@pytest.mark.parametrize("header", [True, False])
def test_packed_pixel_column(cell, header):
    faces = pd.DataFrame({"emotion": LABELS, "pixels": [cell(list(map(str, row))) for row in PIXELS]})
    faces.to_csv("a.csv", header=header, index=False)
    assert_loads_sample("a.csv")
    faces.assign(Usage=["Training"] * 8 + ["PublicTest"] * 3 + ["PrivateTest"]).to_csv("a.csv")
    assert [len(split) for split in data.load("a.csv").splits.values()] == [8, 3, 1]
    faces.loc[4, "pixels"] = cell(["1"] * 17)
    faces.to_csv("a.csv")
    with pytest.raises(InputError, match="line 6: the column 'pixels' does not contain 16 numbers"):
        data.load("a.csv")


def test_xlsx_pixel_table():
    make_frame(label=LABELS).to_excel("a.xlsx")
    assert_loads_sample("a.xlsx")


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("unsampled_cell", ["7", "7.0", "", "300"])
def test_wide_table_with_non_uint8_cell_outside_sample(header, unsampled_cell):
    images = generate_noise(200, 17, 17, 1)
    images[1, 0, 3] = 7
    rows = [[f"{row % 12:02}", *image.ravel()] for row, image in enumerate(images)]
    rows[1][4] = unsampled_cell
    write_csv("a.csv", [["label", *(f"p{number}" for number in range(289))]] * header + rows)
    if unsampled_cell.startswith("7"):
        dataset = data.load("a.csv", hold_out=0)
        assert_array_equal(dataset.train.images, images)
        assert get_class_names(dataset) == [row[0] for row in rows]
    else:
        with pytest.raises(InputError, match=f"line {2 + header}: column 5"):
            data.load("a.csv")


def test_space_delimited_table_with_quoted_labels_and_empty_last_column():
    labels = np.array(["cat", "big dog", "owl"])[LABELS - 1]
    rows = (f'"{label}"  {" ".join(map(str, row))} ""' for label, row in zip(labels, PIXELS, strict=True))
    Path("a.csv").write_text("\n".join(rows))
    assert_loads_sample("a.csv", labels)
