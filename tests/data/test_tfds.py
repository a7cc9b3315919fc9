import collections
import os
import pickle
import socket
import types
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import fsspec
import psutil
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from jaxcnn import data
from jaxcnn.data.names import SPLITS
from jaxcnn.data.readers import downloads, http
from jaxcnn.data.readers import tfds as reader
from jaxcnn.data.readers.records import RecordImages
from jaxcnn.errors import InputError
from tests.data import loopback, samples
from tests.data.samples import generate_noise, get_class_names

tfds = pytest.importorskip("tensorflow_datasets")

needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"tried to reach {host}")
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setattr(http, "TIMEOUTS", (1, 0.3))
    monkeypatch.setattr(http, "BACKOFF_SECONDS", 0)


@pytest.fixture
def published(tmp_path, monkeypatch):
    with loopback.serve_directory(tmp_path / "mirror") as address:
        monkeypatch.setenv("JAXCNN_MIRROR", address)
        yield loopback.fill_mirror(tmp_path / "mirror")


@pytest.mark.parametrize(
    ("name", "second_class"),
    [("mnist", "1"), ("fashion_mnist", "Trouser"), ("cifar10", "automobile"), ("cifar100", "kind_1")],
)
def test_published_datasets_download_once(published, monkeypatch, name, second_class):
    first = data.load(name)
    with loopback.closed_port() as address:
        monkeypatch.setenv("JAXCNN_MIRROR", address)
        again = data.load(**first.origin)
    for dataset in (first, again):
        assert dataset.classes[1] == second_class
        for split, (images, labels) in published[name].items():
            assert_array_equal(dataset.splits[split].images.squeeze(), images)
            assert_array_equal(dataset.splits[split].labels, labels)


def test_published_dataset_slices(published):
    images = published["mnist"]["train"][0]
    dataset = data.load("mnist", split=["train[:50%]+train[-2:]", "validation=train[20:25]"], data_dir="mine")
    assert_array_equal(dataset.train.images[..., 0], images[[*range(20), 38, 39]])
    assert_array_equal(dataset.validation.images[..., 0], images[20:25])
    assert len(dataset.test) == 20
    assert Path("mine/downloads/mnist/train-images-idx3-ubyte.gz").exists()
    for split in ("nothing", "train[5:5]", "train[", "tset=test"):
        with pytest.raises(InputError, match="split"):
            data.load("mnist", split=split, data_dir="mine")


@pytest.mark.parametrize("silent", [False, True])
def test_unreachable_server_fails_fast(monkeypatch, silent):
    with loopback.closed_port(silent=silent) as address:
        monkeypatch.setenv("JAXCNN_MIRROR", address)
        with pytest.raises(data.DownloadError, match=r"cannot be reached.*put cifar-10-binary\.tar\.gz in"):
            data.load("cifar10")


@pytest.fixture
def archive(tmp_path):
    samples.write_cifar_archive(tmp_path / "original")
    return (tmp_path / "original/cifar-10-binary.tar.gz").read_bytes()


def download_archive(monkeypatch, archive, faults, **server):
    with loopback.serve_with_faults(archive, faults, **server) as (address, offsets):
        monkeypatch.setenv("JAXCNN_MIRROR", address)
        data.load("cifar10", data_dir="mine", quiet=True)
    assert Path("mine/downloads/cifar10/cifar-10-binary.tar.gz").read_bytes() == archive
    return offsets


def test_download_resumes_after_server_faults(monkeypatch, archive):
    faults = ["busy", "silent", "busy", "cut", "stall", "busy", "cut"]
    assert download_archive(monkeypatch, archive, faults) == [0, 0, 0, 0, 100, 200, 200, 300]


def test_download_restarts_without_range_support(monkeypatch, archive):
    assert download_archive(monkeypatch, archive, ["cut", "cut"], resumes=False) == [0, 0, 0]


def test_partial_download_resumes_in_next_load(monkeypatch, archive):
    with pytest.raises(data.DownloadError, match="keeps disconnecting after 100 bytes"):
        download_archive(monkeypatch, archive, ["cut", *["nothing"] * 9])
    assert download_archive(monkeypatch, archive, []) == [100]


@pytest.mark.parametrize(("faults", "cause"), [(["page"], "sent a web page"), (["busy"] * 9, "answers 503")])
def test_invalid_response_is_reported_and_discarded(monkeypatch, archive, faults, cause):
    with pytest.raises(data.DownloadError, match=cause):
        download_archive(monkeypatch, archive, faults)
    assert download_archive(monkeypatch, archive, []) == [0]


def test_tls_and_proxy_errors_are_reported(published, monkeypatch):
    monkeypatch.setenv("JAXCNN_MIRROR", os.environ["JAXCNN_MIRROR"].replace("http:", "https:"))
    with pytest.raises(data.DownloadError, match="SSL"):
        data.load("cifar10")
    with loopback.closed_port() as proxy:
        monkeypatch.setattr(
            os,
            "environ",
            {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
            | {"https_proxy": proxy},
        )
        with pytest.raises(data.DownloadError, match="Unable to connect to proxy"):
            data.load("cifar10")


def test_404_error_names_file(published):
    Path("mirror/mnist/t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(data.DownloadError, match=r"t10k-labels-idx1-ubyte\.gz answers 404"):
        data.load("mnist")


@pytest.mark.parametrize("name", downloads.PUBLISHED_DATASETS)
def test_checksum_mismatch_raises(published, monkeypatch, name):
    official, mirror = downloads.get_official_files(name), os.environ.pop("JAXCNN_MIRROR")
    assert set(official) == set(downloads.PUBLISHED_DATASETS[name].files)
    mock_files = {file: (f"{mirror}/{name}/{file}", checksum) for file, (_, checksum) in official.items()}
    monkeypatch.setattr(downloads, "get_official_files", lambda name: mock_files)
    for _ in range(2):  # the failed download is not kept
        with pytest.raises(data.DownloadError, match="checksum differs"):
            data.load(name)


class TinyShapes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "rgb": tfds.features.Image(shape=(None, None, 3)),
            "label": tfds.features.ClassLabel(names=["square", "circle"]),
            "color": tfds.features.ClassLabel(names=["red", "green", "blue"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {split: self._generate_examples(split) for split in ("train", "validation", "test")}

    def _generate_examples(self, split):
        for index in range(12):
            image = Image.fromarray(generate_noise(6, 8, 3, seed=100 * len(split) + index))
            yield (
                index,
                {"rgb": image, "label": -1 if split == "test" else index % 2, "color": index % 3},
            )


def assert_matches(split, examples, label="label"):
    assert_array_equal(split.images, [example["rgb"] for example in examples])
    assert split.labels.tolist() == [example[label] for example in examples]


@pytest.mark.parametrize("stream", [False, True])
def test_prepared_dataset_matches_tfds(stream, capsys):
    pytest.importorskip("array_record")
    builder = TinyShapes(data_dir="prepared", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))
    dataset = data.load("tiny_shapes", data_dir="prepared", split="train[25%:]", stream=stream)
    assert (dataset.classes, dataset.test) == (("square", "circle"), None)
    assert "labels are withheld" in capsys.readouterr().err
    assert_matches(dataset.train, builder.as_data_source("train[25%:]"))
    assert_matches(dataset.validation, builder.as_data_source("validation"))
    by_color = data.load("tiny_shapes:1.0.0", data_dir="prepared", label_column="color", stream=stream)
    assert_matches(by_color.test, builder.as_data_source("test"), "color")


def encode_shard(count):
    examples = [tfds.proto.tf_example_pb2.Example() for _ in range(count)]
    for index, example in enumerate(examples):
        example.features.feature["label"].int64_list.value.append(index % 7)
        example.features.feature["image"].bytes_list.value.append(b"image %d" % index)
    records = [example.SerializeToString() for example in examples]
    return b"".join(len(record).to_bytes(8, "little") + bytes(4) + record + bytes(4) for record in records)


def test_more_array_record_shards_than_file_descriptors():
    array_record = pytest.importorskip("array_record.python.array_record_module")
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    shard_count, instructions = psutil.Process().num_fds() + 200, []
    for index in range(shard_count):
        example = tfds.proto.tf_example_pb2.Example()
        example.features.feature["label"].int64_list.value.append(index)
        example.features.feature["image"].bytes_list.value.append(b"image %d" % index)
        writer = array_record.ArrayRecordWriter(filename := f"shard-{index}", "group_size:1")
        writer.write(example.SerializeToString())
        writer.close()
        instructions.append(tfds.core.utils.shard_utils.FileInstruction(filename, 0, 1, 1))
    resource.setrlimit(resource.RLIMIT_NOFILE, (shard_count, limits[1]))
    try:
        splits = [RecordImages(instructions, "array_record", "image", "label", name) for name in SPLITS]
        for records in splits:
            with ThreadPoolExecutor(4) as pool:
                images = list(pool.map(records.__getitem__, range(shard_count)))
            assert images == [b"image %d" % index for index in range(shard_count)]
            assert records.labels == list(range(shard_count))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def open_records(name, skip, take):
    return RecordImages(
        [types.SimpleNamespace(filename=name, skip=skip, take=take)], "tfrecord", "image", "label", name
    )


def test_tfrecord_with_unknown_owner_loads_and_truncated_one_raises(monkeypatch):
    def raise_unknown_user(index):
        raise KeyError(f"getpwuid(): uid not found: {index}")

    Path("shard").write_bytes(encode_shard(3))
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", raise_unknown_user)
    assert open_records("shard", 1, 2).labels == [1, 2]
    Path("shard").write_bytes(encode_shard(3)[:-1])
    with pytest.raises(InputError, match="truncated"):
        open_records("shard", 1, 2)


def test_remote_shard_uses_one_stream_or_range_requests(monkeypatch):
    bucket, calls = fsspec.filesystem("memory"), collections.Counter()
    bucket.pipe("/set/shard", encode_shard(50))
    open_file, content = bucket.open, encode_shard(50)
    monkeypatch.setattr(bucket, "open", lambda *a, **k: calls.update(["open"]) or open_file(*a, **k))
    monkeypatch.setattr(
        bucket, "cat_file", lambda _, start, end: calls.update(["cat_file"]) or content[start:end]
    )
    records = open_records("memory://set/shard", 0, 50)
    assert [records[index] for index in range(50)] == [b"image %d" % index for index in range(50)]
    assert calls == {"open": 2, "cat_file": 1}
    assert [records[index] for index in (9, 3, 30)] == [b"image 9", b"image 3", b"image 30"]
    assert calls == {"open": 2, "cat_file": 4}
    assert pickle.loads(pickle.dumps(records))[7] == b"image 7"
    bucket.pipe("/set/shard", encode_shard(51))
    assert open_records("memory://set/shard", 0, 50).state != records.state


@needs_tensorflow
def test_tfrecord_matches_tensorflow():
    builder = TinyShapes(data_dir="prepared", file_format="tfrecord")
    builder.download_and_prepare()
    dataset = data.load("tiny_shapes", data_dir="prepared", split="train[3:10]")
    assert_matches(dataset.train, list(tfds.as_numpy(builder.as_dataset("train[3:10]"))))


@needs_tensorflow
def test_accelerators_are_hidden_from_tensorflow(monkeypatch):
    import tensorflow as tf

    hidden = {}
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda devices, kind: hidden.update({kind: devices})
    )
    assert sorted(get_class_names(data.load("tiny_shapes"))) == ["circle"] * 6 + ["square"] * 6
    assert hidden == {"GPU": [], "TPU": []}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tiny_shapes", r"jaxcnn\[tensorflow\]"),
        ("cifar_10", "Did you mean 'cifar10'"),
        ("photos/pets", "no file or directory"),
        ("huggingface:mnist", "no file or directory"),
    ],
)
def test_invalid_dataset_name_raises(monkeypatch, name, cause):
    monkeypatch.setattr(reader, "find_spec", lambda module: None)
    with pytest.raises(InputError, match=cause):
        data.load(name)
