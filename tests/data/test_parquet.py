"""Parquet files in the format of Hugging Face datasets."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise, get_class_names

IMAGES = generate_noise(12, 6, 6, 3)
CLASS_LABEL_FEATURE = {"names": ["owl", "jay", "tit"], "_type": "ClassLabel"}


def write_parquet(path, rows, features=None, **columns):
    def encode_image(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    table = pa.table({"image": list(map(encode_image, IMAGES[rows])), **columns})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features or {}}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path_format", ["set/data/{}-0000{}-of-00002.parquet", "set/default/{}/000{}.parquet"]
)
def test_shards_splits_and_class_names(path_format, stream, capsys):
    features = {"image": {"_type": "Image"}, "bird": CLASS_LABEL_FEATURE}
    for shard, rows in enumerate([range(5), range(5, 8)]):
        write_parquet(
            path_format.format("train", shard),
            rows,
            features,
            bird=np.array(rows) % 3,
            note=["x.png"] * len(rows),
        )
    write_parquet(path_format.format("validation", 0), [8, 9], features, bird=[2, 0])
    write_parquet(path_format.format("test", 0), [10, 11], features, bird=[-1, -1])
    dataset = data.load("set", stream=stream)
    assert (dataset.classes, dataset.test) == (("owl", "jay", "tit"), None)
    assert_array_equal(dataset.train.images, IMAGES[:8])
    assert_array_equal(dataset.train.labels, np.arange(8) % 3)
    assert get_class_names(dataset, "validation") == ["tit", "owl"]
    assert "labels are withheld" in capsys.readouterr().err


def test_label_column_selection_and_label_lists():
    write_parquet("a.parquet", range(3), fine=["x", "y", "x"], coarse=[1, 1, 2])
    with pytest.raises(InputError, match="`label_column`"):
        data.load("a.parquet")
    assert get_class_names(data.load("a.parquet", label_column="fine", hold_out=0)) == ["x", "y", "x"]
    write_parquet(
        "a.parquet",
        range(3),
        {"tags": {"feature": CLASS_LABEL_FEATURE, "_type": "Sequence"}},
        tags=[[0, 2], [], [1]],
    )
    assert data.load("a.parquet", hold_out=0).train.labels.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_multiple_configs_and_lfs_pointers_raise():
    for config in ("full", "small"):
        write_parquet(f"set/{config}/train-0.parquet", range(4), label=[0, 1, 0, 1])
    with pytest.raises(InputError, match=r"full.*small.*Pass one"):
        data.load("set")
    Path("set/small/train-0.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="git lfs pull"):
        data.load("set/small")
