"""Data leakage, split stability and search time of the hold-out.

python -m benchmarks.hold_out honesty TILES     # the magnetic tiles of Huang, Qiu and Yuan (2018)
python -m benchmarks.hold_out copies DATA...
python -m benchmarks.hold_out steadiness DATA...
python -m benchmarks.hold_out speed 100000 [--source DATA]
"""

import os
import re
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import jaxcnn
from jaxcnn import data
from jaxcnn.data.splitting import near_duplicates
from tests.synthetic_images import AUGMENTATIONS, write_examples

app = typer.Typer()


def find_tile_ids(names: list[str]) -> np.ndarray:
    """Each tile was captured at rising exposures (exp1_num_4727.jpg), with numbers a few dozen apart."""
    captures = sorted(
        (int(match[2]), int(match[1]), row)
        for row, name in enumerate(names)
        if (match := re.search(r"exp(\d)_num_(\d+)", name))
    )
    tiles = np.arange(len(names))
    for rank, (number, exposure, row) in enumerate(captures):
        for earlier_number, earlier_exposure, earlier in reversed(captures[max(0, rank - 12) : rank]):
            if earlier_exposure < exposure and number - earlier_number < 60 * (exposure - earlier_exposure):
                tiles[row] = tiles[earlier]
                break
    return tiles


@app.command("honesty")
def measure_leakage(directory: Path, seeds: int = 5, pretrained: bool = False, train: bool = True) -> None:
    """Print validation accuracy and leakage for each way of grouping the images."""
    full_dataset = data.load(directory, hold_out=0, quiet=True)
    tiles = find_tile_ids(list(full_dataset.train.names))
    variants = {
        "nothing": replace(full_dataset, groups_near_duplicates=False),
        "near-duplicates": full_dataset,
        "the true tiles": replace(full_dataset, train=replace(full_dataset.train, groups=tiles)),
    }
    for name, dataset in variants.items():
        scores, leakages = [], []
        for seed in range(seeds):
            split = dataset.with_validation(0.2, seed)
            assert split.held_out is not None
            leakages.append(np.isin(tiles[split.held_out], tiles[~split.held_out]).mean())
            if not train:
                continue
            with tempfile.TemporaryDirectory() as out:
                run = jaxcnn.train(split, pretrained=pretrained, out=out, report=False, verbose=False)
                scores.append(run.metrics["validation_accuracy"])
        per_seed = " ".join(f"{score:.0%}" for score in scores)
        accuracy = f"{statistics.mean(scores):.1%} ({per_seed}); " if train else ""
        print(f"{name:<16}{accuracy}tile also trained on: {np.mean(leakages):.1%}")


@app.command("copies")
def measure_copy_leakage(sources: list[Path], count: int = 200, seeds: int = 20) -> None:
    """Print the fraction of held-out images that have an augmented copy in the training split."""
    for source in sources:
        names = data.load(source, size=32, hold_out=0, quiet=True).train.sample(count).names
        originals, rng = [Image.open(name).convert("RGB") for name in names], np.random.default_rng(0)
        for kind in ("rotated", "cropped", "tilted"):
            images = [image for original in originals for image in AUGMENTATIONS[kind](original, rng)]
            indices = np.arange(len(originals)).repeat(len(images) // len(originals))
            with tempfile.TemporaryDirectory() as directory:
                write_examples(directory, images, rng.integers(0, 2, len(originals))[indices], indices, "jpg")
                dataset = data.load(directory, size=32, hold_out=0, quiet=True)
                masks = [dataset.select_hold_out(0.2, seed) for seed in range(seeds)]
            origins = np.array([Path(name).stem.split("_")[0] for name in dataset.train.names])
            leakage = np.mean([np.isin(origins[mask], origins[~mask]).mean() for mask in masks])
            print(f"{source}, {kind}: {leakage:.1%}")


@app.command("steadiness")
def measure_split_stability(sources: list[Path], seeds: int = 5) -> None:
    """Print the group sizes, and the fraction of the hold-out that is retained when images are added."""
    for source in sources:
        full_dataset = data.load(source, hold_out=0, quiet=True)
        train, start_time = full_dataset.train, time.perf_counter()
        groups = near_duplicates.find_groups([train.source_images], train.labels)
        seconds, sizes = time.perf_counter() - start_time, np.unique(groups, return_counts=True)[1]
        print(
            f"{source}: {len(train):,} images, {sizes[sizes > 1].sum() / len(train):.1%} in groups of up to "
            f"{sizes.max()}, found in {seconds:.1f} s"
        )
        for unit_name, units in {"images": np.arange(len(train)), "groups": groups}.items():
            retained = []
            for seed in range(seeds):
                distinct = np.random.default_rng(seed).permutation(np.unique(units))
                earlier = np.flatnonzero(np.isin(units, distinct[: round(len(distinct) / 1.1)]))
                is_held_out = replace(full_dataset, train=train.take(earlier)).select_hold_out(0.2, seed)
                retained.append(full_dataset.select_hold_out(0.2, seed)[earlier[is_held_out]].mean())
            print(f"  10% more {unit_name}: {np.mean(retained):.1%} retained (min {min(retained):.1%})")


def generate_images(count: int) -> np.ndarray:
    """Return random images with a natural 1/f spectrum. They form no clusters: the search's worst case."""
    from scipy.fft import idctn

    rng, images = np.random.default_rng(0), np.empty((count, 32, 32), np.uint8)
    falloff = 400 / np.hypot(*np.mgrid[1:33, 1:33], dtype=np.float32)
    for block in np.array_split(images, max(1, count // 2000)):
        spectrum = rng.standard_normal(block.shape, np.float32) * falloff
        block[:] = (128 + idctn(spectrum, axes=(1, 2), norm="ortho")).clip(0, 255)
    return images


@app.command("speed")
def measure_search_time(count: int, source: Path | None = None) -> None:
    """Time the near-duplicate search, with 1% of the images flipped, darkened and shifted copies."""
    if source:
        images = np.array(data.load(source, size=32, channels=1, hold_out=0).train.images[:count][..., 0])
    else:
        images = generate_images(count)
    count, copy_count = len(images), len(images) // 100
    images[-copy_count:] = np.pad(images[:copy_count, 1:, ::-1], [(0, 0), (0, 1), (0, 0)], "edge") * 0.8
    split = data.Split(images, np.arange(count) % 10, [""] * count)
    start_time = time.perf_counter()
    groups = near_duplicates.find_groups([split.source_images], split.labels)
    seconds, peak = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    recall = (groups[:copy_count] == groups[-copy_count:]).mean()
    print(f"{count:,} images: {seconds:.1f} s, {peak:.1f} GB at the peak, {recall:.1%} of the copies found")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXCNN_CACHE"] = cache
        app()
