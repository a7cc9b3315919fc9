"""Directory layouts of public datasets: each is read correctly, or fails with options that resolve it."""

import ast
import json
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise, save_image, write_images, write_text

BIRDS = ("jay", "owl", "tit")


def write_noise_images(*paths, root="set"):
    for path in paths:
        save_image(Path(root, path), generate_noise(8, 8, 3, seed=zlib.crc32(path.encode())))


def write_masks(*paths):
    for number, path in enumerate(paths):
        save_image(Path("set", path), np.uint8(np.arange(32 * 32).reshape(32, 32) > 300 + 32 * number) * 255)


def expand_pattern(pattern, numbers=range(4)):
    """Map paths to classes. In `pattern`, c is the class, n each of `numbers`, and i a unique ID."""
    return {
        pattern.format(c=name, n=n, i=10 * class_index + n): name
        for class_index, name in enumerate(BIRDS)
        for n in numbers
    }


def inspect_layout(source="set", **options):
    """Return {split: {path: class}}, and the concatenated warning messages."""
    inspection, root = data.inspect(source, hold_out=0, **options), Path("set").resolve()
    dataset = inspection.dataset
    splits = {
        name: {
            Path(path).relative_to(root).as_posix(): dataset.classes[label]
            for path, label in zip(split.names, split.labels, strict=True)
        }
        for name, split in dataset.splits.items()
    }
    return splits, " ".join(problem.message for problem in inspection.problems)


def parse_suggested_options(**options):
    """Return each `name='value'` in the error from loading "set", as keyword arguments."""
    with pytest.raises(InputError) as error:
        data.load("set", **options)
    suggestions = re.findall(r"`(\w+)=('[^']*')`", str(error.value))
    return [{name: ast.literal_eval(value)} for name, value in suggestions]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("{c}/Imgs/{n}.jpg", "{c}/lung masks/{n}.jpg"),
        ("images/{c}/{n}.jpg", "segmentations/{c}/{n}.png"),
        ("{c}/{n}.jpg", "{c}_GT/{n}.bmp"),
        ("{c}/scan ({n}).png", "{c}/scan ({n})_mask_1.png"),
        ("{c}/{n}_image.tif", "{c}/{n}-seg.tif"),
        ("{c}/{n}.jpg", "{c}/{n}.png"),
        ("train/{c}/{n}.jpg", "ground_truth/{c}/mask_{n}.png"),
    ],
)
def test_masks_are_excluded_and_reported(images, masks):
    write_noise_images(*expand_pattern(images))
    write_masks(*expand_pattern(masks))
    splits, messages = inspect_layout()
    assert (splits, "12 masks" in messages) == ({"train": expand_pattern(images)}, True)


def test_class_named_mask_is_not_excluded():
    write_images("set", {"mask": 3, "no_mask": 3, "with_mask": 3})
    write_noise_images("mask/0_mask.png")
    assert len(inspect_layout()[0]["train"]) == 10


def test_binary_drawings_with_label_in_name_are_not_masks():
    paths = {f"id_{n}_label_{n % 2}.png": str(n % 2) for n in range(8)}
    write_masks(*paths)
    assert inspect_layout()[0] == {"train": paths}


def test_mask_column_is_not_the_file_column():
    write_noise_images(*(images := expand_pattern("x/{i}.png")))
    write_masks(*expand_pattern("y/{i}_seg.png"))
    rows = (f"{path},y/{Path(path).stem}_seg.png,{name}" for path, name in images.items())
    write_text("set/all.csv", "photo,outline,kind", *rows)
    assert inspect_layout()[0] == inspect_layout("set/all.csv")[0] == {"train": images}


@pytest.mark.parametrize(
    "pattern",
    ["fold_{n}/{c}/{i}.png", "cells/Fold {n}/all/{c}/1.png", "patient{i}/{c}/1.png", "{c}/patient{n}/1.png"],
)
def test_partition_directories_are_not_classes(pattern):
    write_noise_images(*expand_pattern(pattern))
    splits, messages = inspect_layout()
    assert (splits, "`group=" in messages) == ({"train": expand_pattern(pattern)}, "patient" in pattern)


def test_fold_level_in_training_split_only():
    train, test = expand_pattern("train/fold{n}/{c}/1.png"), expand_pattern("test/{c}/{n}.png")
    write_noise_images(*train, *test)
    assert inspect_layout()[0] == {"train": train, "test": test}


@pytest.mark.parametrize("prefix", ["", "archive/train/"])
@pytest.mark.parametrize(
    ("outer", "inner"), [(("colour", "grey"), BIRDS), (("8863", "9022", "9023"), ("0", "1"))]
)
def test_ambiguous_class_level_suggests_each_pattern(prefix, outer, inner):
    write_noise_images(
        *(f"{prefix}{one}/{other}/{n}.png" for one in outer for other in inner for n in range(2))
    )
    assert [data.load("set", **options).classes for options in parse_suggested_options()] == [outer, inner]
    assert data.load("set", classes=inner).classes == inner


def test_numbered_subdirectories_warn_and_keep_parent_class():
    write_noise_images(*expand_pattern("{c}/202{n}/1.png"))
    splits, messages = inspect_layout()
    assert (splits, "same subdirectories" in messages) == (
        {"train": expand_pattern("{c}/202{n}/1.png")},
        True,
    )


@pytest.mark.parametrize(
    "extra_image",
    ["jay/cover.png", "banner.png", "docs/figure.png", "images/images/jay/1.png", "extra/owl/1.png"],
)
@pytest.mark.parametrize("pattern", ["{{c}}/{}/{{n}}.png", "images/{}/{{c}}/{{n}}.png"])
def test_extra_image_does_not_prevent_split_detection(pattern, extra_image):
    expected = {split: expand_pattern(pattern.format(split)) for split in ("train", "test")}
    write_noise_images(*expected["train"], *expected["test"], extra_image)
    splits, messages = inspect_layout()
    assert (splits, extra_image in messages) == (expected, True)


def test_nested_copy_of_class_directories_is_excluded():
    write_noise_images(*expand_pattern("{c}/{n}.png"), *expand_pattern("birds/{c}/{n}.png"))
    splits, messages = inspect_layout()
    assert (splits, "12 images in birds/" in messages) == ({"train": expand_pattern("{c}/{n}.png")}, True)


def test_flat_test_directory_among_classes_is_ambiguous():
    write_noise_images(*expand_pattern("{c}/{n}.png"), "test/1.png", "test/2.png")
    assert [data.load("set", **options).classes for options in parse_suggested_options()] == [
        ("jay", "owl", "test", "tit"),
        BIRDS,
    ]


@pytest.mark.parametrize(
    ("files", "line"),
    [
        (("meta/train.txt", "meta/test.txt"), "{c}/{n}"),
        (("train_list.txt", "test_list.txt"), "images/{c}/{n}.jpg {k}"),
        (("a/b/trainval.txt", "a/b/testing.lst"), ".\\{c}\\{n}.jpg\t{k}"),
        (("splits/train.csv", "splits/test.csv"), "/mnt/old/images/{c}/{n}.jpg"),
        ((None, "test_images.txt"), "{c}/{n}.jpg"),
    ],
)
@pytest.mark.parametrize("name", ["owl", "barn owl 2"])
def test_split_lists_define_splits(files, line, name):
    classes, numbers = ("jay", name), {"train": range(4), "test": range(4, 6)}
    expected = {
        s: {f"images/{c}/{n}.jpg": c for c in classes for n in indices} for s, indices in numbers.items()
    }
    write_noise_images(*expected["train"], *expected["test"])
    for file, indices in zip(files, numbers.values(), strict=True):
        if file:
            write_text(
                f"set/{file}", *(line.format(c=c, n=n, k=k) for k, c in enumerate(classes) for n in indices)
            )
    assert inspect_layout() == (expected, "")


def test_split_lists_join_label_table_and_trainval_excludes_validation():
    write_noise_images(*(labels := expand_pattern("img/{i}.png", range(5))))
    write_text(
        "set/labels.csv", "file,species", *(f"{Path(path).name},{name}" for path, name in labels.items())
    )
    for name, numbers in {"trainval": range(4), "val": [3], "test": [4]}.items():
        write_text(f"set/sets/{name}.txt", *expand_pattern("{i}.png", numbers))
    numbers = {"train": range(3), "validation": [3], "test": [4]}
    assert inspect_layout()[0] == {
        split: expand_pattern("img/{i}.png", indices) for split, indices in numbers.items()
    }


def test_split_lists_with_multiword_labels():
    write_noise_images(*expand_pattern("images/10{i}.jpg"))
    for split, numbers in {"train": range(3), "test": [3]}.items():
        lines = (
            f"{path} {name}{' de luxe' * (name == 'owl')}"
            for path, name in expand_pattern("10{i}", numbers).items()
        )
        write_text(f"set/variant_{split}.txt", *lines)
    assert data.load("set").classes == ("jay", "owl de luxe", "tit")


def test_splits_file_is_joined_on_image_id():
    write_noise_images(*(labels := expand_pattern("images/{c}/{n}.jpg")))
    write_text("set/images.txt", *(f"{class_index} {path[7:]}" for class_index, path in enumerate(labels, 1)))
    write_text(
        "set/train_test_split.txt",
        *(f"{class_index} {int(class_index % 4 > 0)}" for class_index in range(1, 13)),
    )
    expected = {
        "train": expand_pattern("images/{c}/{n}.jpg", range(3)),
        "test": expand_pattern("images/{c}/{n}.jpg", [3]),
    }
    assert inspect_layout() == (expected, "")


def test_conflicting_split_lists_suggest_exclude():
    write_noise_images(*expand_pattern("{c}/{n}.png"))
    write_text("set/test1.txt", *expand_pattern("{c}/{n}.png", [0, 1]))
    write_text("set/test2.txt", *expand_pattern("{c}/{n}.png", [1, 2]))
    assert [inspect_layout(**options)[0]["test"] for options in parse_suggested_options()] == [
        expand_pattern("{c}/{n}.png", n) for n in ([0, 1], [1, 2])
    ]


def test_invalid_split_list_raises():
    write_noise_images(*expand_pattern("{c}/{n}.png"))
    write_text("set/test.txt", "jay/0.png", "1.png")
    with pytest.raises(InputError, match=r"test.txt, line 2: 1.png could be any of"):
        data.load("set")


def test_training_log_is_not_a_split_list():
    write_noise_images(*expand_pattern("{c}/{i}.png"))
    write_text("set/train_log.csv", "epoch,loss", *(f"{n},0.{n + 1}" for n in range(4)))
    splits, messages = inspect_layout()
    assert (splits, "train_log.csv" in messages) == ({"train": expand_pattern("{c}/{i}.png")}, True)


@pytest.mark.parametrize(
    ("table", "header", "row"),
    [
        ("val_labels.csv", ["Id,Class"], "v{i},{c}"),
        ("val/answers.tsv", [], "v{i}.png\t{c}"),
        ("val/val_annotations.txt", [], "v{i}.png {c} 0 {n} 7 7"),
    ],
)
def test_label_table_for_one_split(table, header, row):
    expected = {
        "train": expand_pattern("train/{c}/{n}.png"),
        "validation": expand_pattern("val/images/v{i}.png"),
    }
    write_noise_images(*expected["train"], *expected["validation"])
    write_text(f"set/{table}", *header, *expand_pattern(row))
    assert inspect_layout() == inspect_layout(labels=f"set/{table}") == (expected, "")


def test_integer_labels_match_zero_padded_directories():
    train = {f"Final_Training/Images/{k:05}/{n}.ppm": f"{k:05}" for k in (0, 1, 10) for n in range(3)}
    test = {f"Final_Test/Images/t{k}.ppm": f"{k:05}" for k in (0, 10)}
    write_noise_images(*train, *test)
    write_text("set/GT-final_test.csv", "Filename;Width;ClassId", "t0.ppm;8;0", "t10.ppm;8;10")
    separate = inspect_layout("set/Final_Training/Images", test="set/GT-final_test.csv")
    assert inspect_layout() == separate == ({"train": train, "test": test}, "")


def test_unlabeled_train_split_with_labeled_test_split_raises():
    write_noise_images(*expand_pattern("train/{i}.png"), *expand_pattern("test/t{i}.png"))
    write_text("set/test.csv", "file,label", *expand_pattern("t{i}.png,{c}"))
    with pytest.raises(InputError, match=r"train/0.png, have no labels"):
        data.load("set")


def test_metadata_column_with_class_directories_is_ambiguous():
    write_noise_images(*expand_pattern("{c}/{i}.png"))
    write_text("set/credits.csv", "file,camera", *expand_pattern("{c}/{i}.png,c{n}"))
    assert [data.load("set", **options).classes for options in parse_suggested_options()] == [
        ("c0", "c1", "c2", "c3"),
        BIRDS,
    ]


@pytest.mark.parametrize(
    "pattern",
    ["{c}.{i}.jpg", "train/{c}_{i}.png", "photos/{c} ({i}).png", "0{i}-{c}.png", "{i}_label_{c}_x.png"],
)
def test_labels_from_file_names(pattern):
    write_noise_images(*expand_pattern(pattern))
    splits, messages = inspect_layout()
    assert (splits, "from the file names" in messages) == ({"train": expand_pattern(pattern)}, True)


def test_camera_prefixes_are_not_classes():
    write_noise_images(*(f"{prefix}_{n}.jpg" for prefix in ("IMG", "DSC") for n in range(5)))
    with pytest.raises(InputError, match=r"no labels.*`label_pattern`"):
        data.load("set")


def test_label_pattern_with_exclude():
    expected = {split: expand_pattern(split + "/x{n}y-{c}-z.png") for split in ("train", "test")}
    write_noise_images(
        *expected["train"],
        *expected["test"],
        *expand_pattern("train/old/x-{c}-{n}.png"),
        "train/other.png",
        "train/a-b-.gif",
    )
    splits, messages = inspect_layout(label_pattern=r"-(\w+)-", exclude=["old/", "*.gif"])
    assert (splits, "other.png" in messages, "old" in messages) == (expected, True, False)
    assert "`exclude='new'` matches nothing" in inspect_layout(label_pattern=r"-(\w+)-", exclude="new")[1]
    with pytest.raises(InputError, match="matches no path"):
        data.load("set", label_pattern="q(.)")


@pytest.mark.parametrize("file_format", ["jsonl", "xlsx", "parquet"])
def test_jsonl_xlsx_and_parquet_label_tables(file_format):
    expected = {split: expand_pattern(split + "/{i}.png") for split in ("train", "test")}
    for split, labels in expected.items():
        write_noise_images(*labels)
        frame = pd.DataFrame({"file_name": [Path(path).name for path in labels], "label": labels.values()})
        path = f"set/{split}/metadata.{file_format}"
        if file_format == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        elif file_format == "xlsx":
            frame.to_excel(path, startrow=2, startcol=1, index=False)
        else:
            frame.to_parquet(path)
    assert inspect_layout() == (expected, "")


def test_workbook_with_sheet_per_split_and_numeric_file_names():
    expected = {
        "train": expand_pattern("images/{i}.png", range(3)),
        "test": expand_pattern("images/{i}.png", [3]),
    }
    write_noise_images(*expected["train"], *expected["test"])
    with pd.ExcelWriter("set/book.xlsx") as workbook:
        pd.DataFrame({"About": ["Garden birds"]}).to_excel(workbook, sheet_name="Notes")
        for split, labels in expected.items():
            frame = pd.DataFrame(
                {"photo": [float(Path(path).stem) for path in labels], "bird": labels.values()}
            )
            frame.to_excel(workbook, sheet_name=split, index=False)
    assert inspect_layout()[0] == inspect_layout("set/book.xlsx")[0] == expected


def test_label_lists_in_json_lines():
    write_noise_images(*(f"{n}.png" for n in range(4)))
    tags = [["barn owl", "jay"], ["jay"], [], []]
    write_text(
        "set/metadata.jsonl", *(json.dumps({"file_name": f"{n}.png", "tags": tags[n]}) for n in range(4))
    )
    assert data.load("set", hold_out=0).train.labels.tolist() == [[1, 1], [0, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    "cell", ["/data/upload/3/0a1b2c3d-my {i}.jpg", "https://example.org/b/my%20{i}.jpg?size=2", "MY {i}.JPG"]
)
def test_annotation_tool_paths_resolve(cell):
    write_noise_images(*expand_pattern("images/my {i}.jpg"))
    write_text("set/project.csv", "choice,image", *expand_pattern("{c}," + cell))
    assert inspect_layout()[0] == {"train": expand_pattern("images/my {i}.jpg")}


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", "10", "1,000", "10,000"], ("1", "10", "1000", "10000")),
        (["500", "1.000", "2.000.000", "5"], ("5", "500", "1000", "2000000")),
        (["0,000", "1,000", "2,000", "10,000"], ("0", "1", "2", "10")),
    ],
)
def test_labels_with_thousands_separators(cells, classes):
    write_noise_images(*expand_pattern("{i}.png"))
    write_text(
        "set/notes.csv",
        "file,label",
        *(f'{10 * class_index + n}.png,"{cells[n]}"' for class_index in range(3) for n in range(4)),
    )
    assert data.load("set").classes == classes


def test_space_padded_table_and_boolean_split_column():
    write_noise_images(*(labels := expand_pattern("cell {i}.png")))
    write_text("set/labels.csv", *expand_pattern("cell {i}.png   0.{n:<12} {c}"))
    assert inspect_layout(label_column=3)[0] == {"train": labels}
    write_text("set/labels.csv", "path,bird,is_valid", *(f"{p},{c},{'3' in p}" for p, c in labels.items()))
    assert inspect_layout()[0]["validation"] == expand_pattern("cell {i}.png", [3])


def test_header_only_table_raises():
    write_noise_images(*expand_pattern("images/{c}{n}.png"))
    write_text("set/answers.csv", "image,labels")
    with pytest.raises(InputError, match=r"answers\.csv has a header but no rows"):
        data.load("set")


def test_group_column_is_inferred():
    write_noise_images(*expand_pattern("{i}.png"))
    write_text(
        "set/meta.csv", "image_id,lesion_id,label,class_id,sex", *expand_pattern("{i},L{n},{c},{c}0,f")
    )
    (problem,) = data.inspect("set").problems
    assert (problem.kind, "`group='lesion_id'`" in problem.message) == ("inferred-group", True)
    assert data.inspect("set", group="lesion_id").problems == []
    assert data.load("set", group="").train.groups is None


@pytest.mark.parametrize("layout", ["column", "directory"])
def test_patient_stays_in_one_split_by_default(layout):
    rows = [(f"patient{index // 5}", "ab"[index // 5 % 2], index) for index in range(60)]
    if layout == "column":
        write_noise_images(*(f"{patient}-{index}.png" for patient, _, index in rows))
        lines = (f"{patient}-{index}.png,{patient},{label}" for patient, label, index in rows)
        write_text("set/labels.csv", "file,patient_id,label", *lines)
    else:
        write_noise_images(*(f"{label}/{patient}/{index}.png" for patient, label, index in rows))
    dataset = data.load("set")
    train, validation = (
        {re.findall(r"patient\d+", name)[-1] for name in split.names} for split in dataset.splits.values()
    )
    assert (len(train), len(validation), train & validation) == (10, 2, set())


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("birds.zip", b"PK", "Unpack"),
        ("train_32x32.mat", b"MATLAB", "scipy.io.loadmat"),
        ("a/IM0001", bytes(128) + b"DICM", "DICOM file; convert"),
        ("a/1.dcm", bytes(128) + b"DICM", "DICOM file; convert"),
    ],
)
def test_unsupported_format_reports_conversion_hint(name, content, hint):
    write_text(f"set/{name}")
    Path("set", name).write_bytes(content)
    for source in ("set", f"set/{name}"):
        with pytest.raises(InputError, match=f"(?s){Path(name).name}.*{hint}"):
            data.load(source)
    write_noise_images(*expand_pattern("{c}/{n}.png"))
    assert re.search(f"(?s){Path(name).name}.*{hint}", inspect_layout()[1])


def test_npz_takes_precedence_over_preview_image():
    write_noise_images("assets/preview.png")
    np.savez("set/birds.npz", x=generate_noise(6, 4, 4), y=np.arange(6) % 2)
    with zipfile.ZipFile("set/more.zip", "w"):
        inspection = data.inspect("set", hold_out=0)
    assert len(inspection.dataset.train) == 6
    assert {Path(case[0]).name for problem in inspection.problems for case in problem.examples} == {
        "preview.png",
        "more.zip",
    }


NAMES = st.sampled_from(
    ["train", "test", "val", "images", "masks", "fold_1", "fold_2", "jay", "owl", "0", "1"]
)
FILES = st.sampled_from(
    ["1.png", "2.jpg", "jay_1.png", "owl_1.png", "1_mask.png", "boxes.xml", "test.txt", "a.csv"]
)


@given(st.lists(st.tuples(st.lists(NAMES, max_size=3), FILES), min_size=1, max_size=14))
def test_every_file_is_used_or_reported(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("tree")
    paths = sorted({"/".join([*directories, name]) for directories, name in files})
    images = [path for path in paths if path.endswith(("png", "jpg"))]
    write_noise_images(*images, root=root)
    for path in set(paths) - set(images):
        write_text(
            root / path,
            *(f"{image},{BIRDS[len(image) % 2]}" if "csv" in path else image for image in images[::2]),
        )
    try:
        inspection = data.inspect(root, hold_out=0)
    except InputError:
        return
    used = [name for split in inspection.dataset.splits.values() for name in split.names]
    reported = [
        case[0] for problem in inspection.problems if problem.kind == "left-out" for case in problem.examples
    ]
    assert set(used).isdisjoint(reported)
    assert {str(root / path) for path in paths if not path.endswith(("txt", "csv"))} <= {*used, *reported}
