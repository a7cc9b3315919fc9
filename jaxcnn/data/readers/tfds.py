"""Read datasets by their tensorflow-datasets names."""

import difflib
import os
import re
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxcnn.config.data_options import Options, make_absolute
from jaxcnn.data.contents import EncodedImages, Examples, Problem, SourceContents
from jaxcnn.data.names import SPLITS, format_truncated_list, make_names_unique, parse_split_name
from jaxcnn.data.readers import downloads
from jaxcnn.errors import InputError

# No "namespace:name", which tfds looks up in Google Cloud Storage.
DATASET_NAME = re.compile(r"(?P<set>[a-z][a-z0-9_]*)(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")


def read_tfds(name: str, options: Options) -> SourceContents:
    data_dir = make_absolute(options.data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    is_published = name in downloads.PUBLISHED_DATASETS
    # Searching for a prepared copy imports tfds, which is slow and rarely needed for the published datasets.
    may_be_prepared = not is_published or "://" in data_dir or Path(data_dir, name).is_dir()
    builder = _find_prepared_builder(name, data_dir) if may_be_prepared else None
    if builder is None and is_published:
        return _apply_split_slices(downloads.read_published(name, options), name, options)
    return _read_prepared(builder or _prepare_dataset(name, data_dir), options)


def _find_prepared_builder(name: str, data_dir: str) -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    try:
        return builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        return None


def _prepare_dataset(name: str, data_dir: str) -> Any:
    import tensorflow_datasets as tfds

    registered_names = tfds.list_builders(with_community_datasets=False)
    if re.split("[/:]", name)[0] not in registered_names:
        similar = difflib.get_close_matches(name, ["digits", *registered_names], n=1, cutoff=0.8)
        raise InputError(
            f"There is no file or directory {name!r}, and no tensorflow-datasets set of that name."
            + (f" Did you mean {similar[0]!r}?" if similar else "")
        )
    if find_spec("tensorflow") is None:
        raise InputError(
            f"{name} is not prepared in {data_dir}, and preparing it needs TensorFlow: "
            "pip install 'jaxcnn[tensorflow]'. If it is prepared elsewhere, pass `data_dir`."
        )
    import tensorflow as tf

    with suppress(RuntimeError):  # the caller has already initialized TensorFlow
        for accelerator in ("GPU", "TPU"):  # otherwise TensorFlow allocates the memory that JAX needs
            tf.config.set_visible_devices([], accelerator)
    try:
        file_format = "array_record" if find_spec("array_record") else "tfrecord"
        builder = tfds.builder(name, data_dir=data_dir, file_format=file_format)
    except (ValueError, AssertionError) as error:  # no such configuration, or version
        raise InputError(str(error)) from error
    _select_feature_keys(builder.info, Options())
    urls = [url for url in builder.url_infos or () if url.startswith("http")]
    if not any(Path(data_dir, "downloads", builder.name).glob("*")):
        downloads.require_reachable(
            name, urls[:1], "Check the network, or pass `data_dir` for a prepared copy."
        )
    try:
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except (OSError, AssertionError, tfds.download.DownloadError) as error:  # it asserts on manual downloads
        raise downloads.DownloadError(f"Cannot prepare {name}: {error}") from error
    return builder


def _read_prepared(builder: Any, options: Options) -> SourceContents:
    from jaxcnn.data.readers.records import RecordImages

    info = builder.info
    image_key, label_key = _select_feature_keys(info, options)
    classes = make_names_unique(info.features[label_key].names)
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in ("array_record", "tfrecord"):
        raise InputError(f"{builder.data_dir} is stored as {file_format}. Prepare it again as array_record.")

    splits, problems = {}, []
    for split, spec in _resolve_split_specs(list(info.splits), options).items():
        _resolve_row_ranges(spec, info.splits)
        source_name, location = f"{info.name} {spec}", f"{builder.data_dir} ({spec})"
        records = RecordImages(
            info.splits[spec].file_instructions, file_format, image_key, label_key, location
        )
        class_indices = records.labels
        if min(class_indices, default=0) < 0:
            if split == "train":
                raise InputError(f"{source_name} has examples without a label. Select another `split`.")
            problems.append(Problem("left-out", f"Left out {source_name}, whose labels are withheld."))
            continue
        images = EncodedImages(records, location, records.state)
        names = [f"{source_name} #{row}" for row in range(len(records))]
        splits[split] = Examples(images, [classes[index] for index in class_indices], names, source_name)
    layout = f"tensorflow-datasets {info.full_name} in {builder.data_dir}, labels from {label_key!r}"
    return SourceContents(splits, layout, classes, problems=tuple(problems))


def _select_feature_keys(info: Any, options: Options) -> tuple[str, str]:
    import tensorflow_datasets as tfds

    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    default_keys = [*(info.supervised_keys or ()), "image", "label"]

    def select_key(feature_type: type, requested: object) -> str:
        candidates = [key for key, feature in features.items() if isinstance(feature, feature_type)]
        preferred = [key for key in (default_keys if requested is None else [requested]) if key in candidates]
        if not preferred and (requested is not None or len(candidates) != 1):
            raise InputError(
                f"{info.name} needs one image and one class label per example, but its "
                f"{feature_type.__name__} features are: {format_truncated_list(candidates) or 'none'}. "
                "Select a label with `label_column`."
            )
        return str((preferred or candidates)[0])

    return select_key(tfds.features.Image, None), select_key(tfds.features.ClassLabel, options.label_column)


def _resolve_split_specs(available: list[str], options: Options) -> dict[str, str]:
    """Map each split to a tfds split spec: from `options.split`, or else the tfds split of the same name."""
    specs = {split: name for name in sorted(available, reverse=True) if (split := parse_split_name(name))}
    for request in [options.split] if isinstance(options.split, str) else options.split or ():
        split, _, spec = request.rpartition("=")
        if (split or "train") not in SPLITS:
            raise InputError(f"In `split={request!r}`, {split!r} is not one of {', '.join(SPLITS)}.")
        specs[split or "train"] = spec
    if not specs:
        raise InputError(f"Select the training split with `split`, from: {format_truncated_list(available)}.")
    return {split: specs[split] for split in SPLITS if split in specs}


def _resolve_row_ranges(spec: str, splits: Any) -> list[tuple[str, range]]:
    import tensorflow_datasets as tfds

    try:
        parts = tfds.core.ReadInstruction.from_spec(spec).to_absolute(splits)
    except (ValueError, KeyError, AssertionError) as error:
        raise InputError(f"Cannot read the split {spec!r}: {error}") from None
    ranges = [
        (part.splitname, range(splits[part.splitname].num_examples)[part.from_ : part.to]) for part in parts
    ]
    if not any(rows for _, rows in ranges):
        raise InputError(f"The split {spec!r} has no examples.")
    return ranges


def _apply_split_slices(contents: SourceContents, name: str, options: Options) -> SourceContents:
    """Apply the tfds split specs in `options.split` to a dataset that was read from its published files."""
    contents = replace(contents, layout=f"{name}, downloaded as {contents.layout}")
    if not options.split:
        return contents
    import tensorflow_datasets as tfds

    sizes = {
        split: tfds.core.SplitInfo(split, [len(examples.labels)], 0)
        for split, examples in contents.splits.items()
    }
    splits = {
        split: Examples.join(
            [
                contents.splits[part].take(rows, spec)
                for part, rows in _resolve_row_ranges(spec, sizes)
                if rows
            ]
        )
        for split, spec in _resolve_split_specs(list(sizes), options).items()
    }
    return replace(contents, splits=splits)
