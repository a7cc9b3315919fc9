"""Find the images to predict on, from files, directories and tables that list them."""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxcnn.config.data_options import PathLike
from jaxcnn.data.readers.listing import Listing
from jaxcnn.data.readers.locator import ImageLocator
from jaxcnn.data.readers.table import is_table_file, read_tables
from jaxcnn.data.readers.tree import FileTree
from jaxcnn.errors import InputError


def find_images(paths: Iterable[PathLike] | PathLike) -> list[Path]:
    """Expand paths into a list of image files, in the order of `paths`.

    Args:
        paths: image files, directories to search recursively, or tables that list image files.
    """
    results = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise InputError(f"There is no file or directory {path}.")
        if path.is_dir():
            images = list(map(Path, FileTree(path).images))
        else:
            images = _find_listed_images(path) if is_table_file(path) else [path]
        if not images:
            raise InputError(f"There are no images in {path}.")
        results += images
    return results


def _find_listed_images(path: Path) -> list[Path]:
    tree = FileTree(path.absolute().parent)
    locator = ImageLocator(tree, lambda: tree.images)
    tables = read_tables(path.absolute())
    listings = list(filter(None, (Listing.from_table(table, locator) for table in tables)))
    if not listings:
        raise InputError(f"No column of {path} names image files.")
    for listing in listings:
        for row, file in enumerate(map(Path, listing.paths)):
            if not file.is_file():
                raise InputError(f"{listing.table.format_location(row)}: there is no file {file}.")
    files = (Path(file) for listing in listings for file in listing.paths)
    return [path.parent / x.relative_to(tree.root) if x.is_relative_to(tree.root) else x for x in files]
