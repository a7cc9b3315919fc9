"""Images with a table of file names and labels."""

from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import get_class_names, write_images

LABELS = ["cat", "dog, large", "cat", "dog, large", "cat", "cat"]
ROWS = [5, 0, 3, 1, 4, 2]  # not the order of the files


@pytest.fixture
def pixels():
    return list(write_images("set", {"images": 6}).values())


def make_frame(path_format="{}.png", **columns):
    return pd.DataFrame({"image": [path_format.format(row) for row in ROWS], **columns})


@pytest.mark.parametrize(
    "path_format", ["{}.png", "images/{}.png", "images\\{}.png", "{}", "C:\\old\\{}.png"]
)
@pytest.mark.parametrize("csv_options", [{}, {"index": False, "header": False}, {"index": False, "sep": ";"}])
def test_file_column_resolves_to_images(pixels, path_format, csv_options):
    make_frame(path_format, breed=LABELS).to_csv("set/labels.csv", **csv_options)
    for source in ("set", "set/labels.csv"):
        dataset = data.load(source, hold_out=0)
        assert get_class_names(dataset) == LABELS
        assert_array_equal(dataset.train.images, [pixels[row] for row in ROWS])


def test_label_table_outside_source_directory(pixels):
    make_frame(label=LABELS)[["label", "image"]].to_csv("answers.csv")
    assert get_class_names(data.load("set/images", labels="answers.csv", hold_out=0)) == LABELS


def test_one_hot_columns(pixels):
    make_frame(MEL=[1.0, 0, 0, 1, 0, 1], NV=[0.0, 1, 1, 0, 1, 0]).to_csv("set/truth.csv", index=False)
    assert get_class_names(data.load("set", hold_out=0)) == ["MEL", "NV", "NV", "MEL", "NV", "MEL"]


def test_label_split_and_group_columns(pixels, capsys):
    make_frame(dx=LABELS, lesion=[1, 1, 2, 2, 2, 3], split=["train"] * 4 + ["test"] * 2).to_csv(
        "set/meta.csv"
    )
    with pytest.raises(InputError, match=r"'dx', the column 'lesion'.*`label_column`"):
        data.load("set")
    assert get_class_names(data.load("set", label_column="dx", group="lesion"), "test") == ["cat", "cat"]
    assert "shares 1 group with the train split: 2" in capsys.readouterr().err


@pytest.mark.parametrize("table_path", ["set/{}.csv", "set/{}/labels.csv"])
def test_per_split_tables_with_identical_file_names(table_path):
    written = write_images("set", {"train": 6, "test": 6})
    for split in ("train", "test"):
        make_frame(label=LABELS).to_csv(table_path.format(split), index=False)
    make_frame(label=["cat"] * 6).to_csv("set/sample_submission.csv", index=False)
    dataset = data.load("set")
    for name, split in dataset.splits.items():
        assert_array_equal(
            split.images, [written[str(Path(f"set/{name}/{row}.png").resolve())] for row in ROWS]
        )
    assert get_class_names(dataset, "test") == LABELS


def test_single_table_preserves_directory_splits():
    write_images("set", {"train": 4, "test": 2})
    files = [f"train/{number}.png" for number in range(4)] + ["test/0.png", "test/1.png"]
    pd.DataFrame({"file": files, "label": LABELS}).to_csv("set/labels.csv")
    assert get_class_names(data.load("set"), "test") == LABELS[4:]


def test_missing_and_unlisted_images(pixels, capsys):
    Path("set/images/5.png").rename("set/images/extra.png")
    make_frame(label=LABELS).to_csv("set/labels.csv", header=False, index=False)
    with pytest.raises(InputError, match=r"5\.png: No such file"):
        data.load("set")
    assert get_class_names(data.load("set", skip_unreadable=True, hold_out=0)) == LABELS[1:]
    assert "1 image with no label" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0.png,a\n1.png,\n2.png,b", "line 3: the column 'label' is empty"),
        ('0.png,a\n1.png,"a\n2.png,b', "labels.csv: a quote on line 3"),
        ("0.png,a\n1.png\n2.png,b", "line 3: 1 cells"),
        ("0.png,a\n1.png,a\n0.png,b", "line 4: 0.png is 'b', but 'a' on line 2"),
    ],
)
def test_invalid_row_error_names_line(pixels, rows, message):
    Path("set/labels.csv").write_text(f"file,label\n{rows}\n")
    with pytest.raises(InputError, match=message):
        data.load("set")


def test_table_is_reconciled_with_class_directories(capsys):
    def load_with(*rows):
        Path("set/meta.csv").write_text("\n".join(rows))
        return data.load("set", hold_out=0)

    write_images("set", {"a": 2, "b": 2})
    shards = load_with("file,label", "a/0.png,x", "a/1.png,y", "b/0.png,x", "b/1.png,y")
    assert get_class_names(shards) == ["x", "y", "x", "y"]
    assert get_class_names(load_with("file,label", "a/0.png,a", "b/0.png,b")) == ["a", "a", "b", "b"]
    assert load_with("author,licence", "me,MIT").classes == ("a", "b")
    assert load_with("file,url", "a/0.png,u1", "a/1.png,u2", "b/0.png,u3", "b/1.png,u4").classes == ("a", "b")
    assert "come from the directories" in capsys.readouterr().err
    with pytest.raises(InputError, match="'b', but its directory is 'a'"):
        load_with("file,label", "a/0.png,a", "a/1.png,b", "b/0.png,b")


def test_shard_directories_are_not_fallback_classes():
    write_images("set", {"images_part_1": 1, "images_part_2": 1})
    Path("set/meta.csv").write_text("file,dx,sex\nimages_part_1/0.png,a,f\nimages_part_2/0.png,b,m")
    with pytest.raises(InputError, match="`label_column`"):
        data.load("set")
