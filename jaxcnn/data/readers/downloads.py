"""Download CIFAR and MNIST by name, without TensorFlow.

tfds needs TensorFlow to prepare these datasets, so it only supplies the URLs and checksums. `binary` parses
the files in a second, where preparing and decoding them with tfds takes half a minute.
"""

import gzip
import hashlib
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from jaxcnn import storage, terminal
from jaxcnn.config.data_options import Options, make_absolute
from jaxcnn.data.contents import SourceContents
from jaxcnn.data.readers import binary
from jaxcnn.errors import JaxcnnError


class DownloadError(JaxcnnError):
    """A dataset could not be downloaded."""


@dataclass(frozen=True)
class PublishedDataset:
    files: tuple[str, ...]
    classes: tuple[str, ...] | None = None  # class names, if the files have only indices


_IDX_FILES = tuple(
    f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")
)
_FASHION_MNIST_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
PUBLISHED_DATASETS = {
    "cifar10": PublishedDataset(("cifar-10-binary.tar.gz",)),
    "cifar100": PublishedDataset(("cifar-100-binary.tar.gz",)),
    "mnist": PublishedDataset(_IDX_FILES),
    "fashion_mnist": PublishedDataset(_IDX_FILES, _FASHION_MNIST_CLASSES),
}


def _get_download_directory(name: str, options: Options) -> Path:
    is_local = options.data_dir and "://" not in str(options.data_dir)
    root = Path(make_absolute(str(options.data_dir))) if is_local else storage.get_cache_directory()
    return root / "downloads" / name


def read_published(name: str, options: Options) -> SourceContents:
    dataset, directory = PUBLISHED_DATASETS[name], _get_download_directory(name, options)
    paths = [directory / file for file in dataset.files]
    if not all(path.exists() for path in paths):
        _download_files(name, directory, options.quiet)
    if len(paths) == 1:
        return binary.read_cifar_archive(paths[0])
    contents = binary.read_idx([path for path in paths if binary.IDX_IMAGES.fullmatch(path.name)], options)
    if dataset.classes is None:
        return contents
    names = {str(index): name for index, name in enumerate(dataset.classes)}
    splits = {
        split: replace(examples, labels=[names.get(str(label), label) for label in examples.labels])
        for split, examples in contents.splits.items()
    }
    return replace(contents, splits=splits, classes=dataset.classes)


def require_reachable(name: str, urls: Iterable[str], hint: str) -> None:
    """Raise DownloadError if a URL is unreachable, where tfds would retry for minutes or hang."""
    from jaxcnn.data.readers import http

    for url in urls:
        try:
            http.probe_url(url)
        except http.Failure as error:
            raise DownloadError(f"Cannot download {name}: {url} {error}. {hint}") from error


def get_official_files(name: str) -> dict[str, tuple[str, str | None]]:
    """Map each file name to its URL and SHA-256 checksum, as recorded by tfds."""
    import tensorflow_datasets as tfds

    return {info.filename: (url, info.checksum) for url, info in tfds.builder_cls(name).url_infos.items()}


def _download_files(name: str, directory: Path, quiet: bool) -> None:
    from jaxcnn.data.readers import http

    files, mirror = PUBLISHED_DATASETS[name].files, os.environ.get("JAXCNN_MIRROR", "").rstrip("/")
    sources = (
        {file: (f"{mirror}/{name}/{file}", None) for file in files} if mirror else get_official_files(name)
    )
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        for file in (file for file in files if not (directory / file).exists()):
            (url, checksum), partial_path = sources[file], directory / f".{file}.unfinished"
            if not quiet:
                terminal.log_info(f"Downloading {url} to {directory}")
            try:
                http.download_file(url, partial_path, quiet=quiet)
                if reason := _find_archive_error(partial_path, checksum):
                    partial_path.unlink()
                    raise http.Failure(reason)
            except http.Failure as error:
                raise DownloadError(
                    f"Cannot download {name}: {url} {error}. Try again to resume the download, "
                    f"or put {', '.join(files)} in {directory} yourself."
                ) from error
            partial_path.replace(directory / file)


def _find_archive_error(archive: Path, checksum: str | None) -> str | None:
    try:
        with gzip.open(archive) as content:
            if not sum(map(len, iter(lambda: content.read(1 << 20), b""))):
                return "is empty"
    except (gzip.BadGzipFile, EOFError, zlib.error):
        with archive.open("rb") as file:
            is_html = file.read(100).lstrip().startswith(b"<")
        return "sent a web page, such as a login, and not the file" if is_html else "sent a corrupt archive"
    if checksum not in (None, hashlib.sha256(archive.read_bytes()).hexdigest()):
        return "is not the published file: its checksum differs"
    return None
