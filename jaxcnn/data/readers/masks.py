"""Detect segmentation masks, which many datasets store alongside their images."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from jaxcnn.data.decoding.decoder import UnreadableImageError, open_view
from jaxcnn.data.names import get_stem, split_words
from jaxcnn.data.readers.tree import FileTree

MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "trimap", "trimaps", "matte"),
    *("annotation", "annotations", "gt", "groundtruth", "truth", "label", "labels"),
}

_ANY_WORD = "|".join(MASK_WORDS)
_MASK_AFFIX = re.compile(rf"[ _.-](?:{_ANY_WORD})[ _.-]?\d{{0,3}}$|^(?:{_ANY_WORD})[ _.-]", re.IGNORECASE)
_IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img")
_SAMPLE_SIZE = 7


def find_masks(tree: FileTree) -> set[str]:
    """Find masks by name, confirmed by location or pixel values, because "mask" may also be a class."""
    by_directory, masks = _find_by_directory_name(tree)
    paired, unpaired, lossless = _find_by_file_name(tree.images)
    groups = [*by_directory, paired, unpaired, lossless]
    candidates = set().union(*groups)
    for paths in groups:
        if masks.issuperset(paths) or not _have_mask_histograms(paths):
            continue
        others = [path for path in tree.images if path not in candidates] or sorted(candidates - set(paths))
        if paths is paired or (others and not _have_mask_histograms(others)):  # else all are line drawings
            masks.update(paths)
    return masks


def _find_by_directory_name(tree: FileTree) -> tuple[list[list[str]], set[str]]:
    """Return the images under each mask-like directory name, and those confirmed by a sibling images/."""
    candidates, confirmed = defaultdict[str, list[str]](list), set[str]()
    images = tree.images_by_directory
    prefixes = {tuple(map(str.lower, parts[:end])) for parts in images for end in range(1, len(parts) + 1)}
    for parts, paths in images.items():
        depth = next((i for i, name in enumerate(parts) if MASK_WORDS.intersection(split_words(name))), None)
        if depth is not None:
            *parents, name = map(str.lower, parts[: depth + 1])
            candidates[name] += paths
            has_image_sibling = any((*parents, sibling) in prefixes for sibling in _IMAGE_DIRECTORY_NAMES)
            if has_image_sibling and name in MASK_WORDS - {"label", "labels"}:
                confirmed.update(paths)
    return list(candidates.values()), confirmed


def _find_by_file_name(images: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the files like 1_mask.png with a 1.png, those without one, and those like 1.png with a 1.jpg."""
    paired, unpaired = list[str](), list[str]()
    if candidates := [path for path in images if _MASK_AFFIX.search(get_stem(path))]:
        stems = {path.rpartition(".")[0] for path in images}
        for path in candidates:
            image_stem = path.rpartition(os.sep)[0] + os.sep + _MASK_AFFIX.sub("", get_stem(path))
            (paired if image_stem in stems else unpaired).append(path)
    lossless = [path for path in images if not path.lower().endswith((".jpg", ".jpeg"))]
    jpeg_stems = {path.rpartition(".")[0] for path in set(images).difference(lossless)} if lossless else set()
    return paired, unpaired, [path for path in lossless if path.rpartition(".")[0] in jpeg_stems]


def _have_mask_histograms(paths: Sequence[str]) -> bool:
    """Whether most sampled images have few gray levels, or are binary except for compression artifacts."""
    results = []
    for path in paths[:: max(1, len(paths) // _SAMPLE_SIZE)][:_SAMPLE_SIZE]:
        with suppress(UnreadableImageError), open_view(path) as view:
            image = view.stretched() if view.stretched else view.image
            counts = np.array(image.resize((64, 64), Image.Resampling.NEAREST).convert("L").histogram())
            has_few_levels = np.sort(counts)[-8:].sum() > 0.95 * counts.sum()
            results.append(has_few_levels or counts[16:-16].sum() < 0.05 * counts.sum())
    return bool(2 * sum(results) > len(results))
