"""Seeded natural-looking images, and the dependent copies of them that leak across a naive split."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

ORIENTATIONS = (None, *Image.Transpose)  # the eight flips and right-angle rotations


def generate_natural_image(seed, size=(96, 72)):
    """Return an RGB image of `size` (width, height): occluding shapes under multi-scale texture."""
    rng = np.random.default_rng([seed, 1])
    image = Image.new("RGB", size, tuple(rng.integers(40, 216, 3).tolist()))
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(0.4, 0.04, 40) * min(size):
        center, extent = rng.uniform(0, size), radius * rng.uniform(0.5, 1.5, 2)
        draw_shape = draw.ellipse if rng.random() < 0.6 else draw.rectangle
        draw_shape([*(center - extent), *(center + extent)], tuple(rng.integers(20, 236, 3).tolist()))
    layers = [image.filter(ImageFilter.GaussianBlur(0.6))] + [
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size, Image.BICUBIC)
        for side in (4, 10, 24)
    ]
    return Image.fromarray(np.average(layers, axis=0, weights=[6, 2, 1.5, 1]).astype(np.uint8))


def recompress_image(image, quality=60):
    image.save(buffer := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(buffer).convert(image.mode)


def orient_image(image, orientation):
    return image if orientation is None else image.transpose(orientation)


def crop_randomly(image, rng, min_fraction=0.8):
    """Keep `min_fraction` to all of each side, independently, at a random offset."""
    extent = rng.uniform(min_fraction, 1, 2) * image.size
    corner = rng.uniform(0, image.size - extent)
    return image.crop(tuple(np.r_[corner, corner + extent].round().astype(int).tolist()))


def add_noise(image, rng, sigma=3):
    pixels = np.asarray(image)
    return Image.fromarray((pixels + rng.normal(0, sigma, pixels.shape)).clip(0, 255).astype(np.uint8))


def generate_panning_video(seed, frame_count=60, size=(96, 72)):
    """Return frames that pan by 3% of their width each, so that distant frames share no pixels."""
    rng, (width, height), step = np.random.default_rng([seed, 2]), size, 0.03 * size[0]
    panorama = Image.new("RGB", (round(width + step * frame_count), height))
    for left in range(0, panorama.width, width):
        panorama.paste(generate_natural_image(int(rng.integers(2**31)), size), (left, 0))
    offsets = (round(step * index) for index in range(frame_count))
    return [add_noise(panorama.crop((left, 0, left + width, height)), rng) for left in offsets]


def generate_static_video(seed, frame_count=60, size=(96, 72)):
    """Return frames of a fixed camera, each with sensor noise and a small object at a random position."""
    rng, background, frames = np.random.default_rng([seed, 3]), generate_natural_image(seed, size), []
    for _ in range(frame_count):
        frame, center, radius = background.copy(), rng.uniform(0, size), 0.08 * min(size)
        ImageDraw.Draw(frame).ellipse([*(center - radius), *(center + radius)], (200, 180, 160))
        frames.append(add_noise(frame, rng))
    return frames


# Each maps a source image and a random generator to the images that a dataset holds of it.
AUGMENTATIONS = {
    "plain": lambda image, rng: [image],
    "recompressed": lambda image, rng: [image, recompress_image(image)],
    "flipped": lambda image, rng: [orient_image(image, orientation) for orientation in ORIENTATIONS[:3]],
    "rotated": lambda image, rng: [image.rotate(angle, expand=True) for angle in (0, 90, 180, 270)],
    "cropped": lambda image, rng: [crop_randomly(image, rng) for _ in range(3)],
    "tilted": lambda image, rng: [image.rotate(angle, Image.BILINEAR) for angle in rng.uniform(-15, 15, 3)],
}
VIDEOS = {"panning_video": generate_panning_video, "static_video": generate_static_video}


def generate_examples(kind, source_count, seed=0, frame_count=60, size=(96, 72)):
    """Return PIL images, their labels and their source indices.

    `kind` is a key of `AUGMENTATIONS` or `VIDEOS`. A random half of the sources has label 1, so the accuracy
    on unseen sources is 50% in expectation.
    """
    rng, images, sources = np.random.default_rng([seed, 4]), [], []
    for source, source_seed in enumerate(rng.integers(2**31, size=source_count).tolist()):
        if kind in VIDEOS:
            copies = VIDEOS[kind](source_seed, frame_count, size)
        else:
            copies = AUGMENTATIONS[kind](generate_natural_image(source_seed, size), rng)
        images += copies
        sources += [source] * len(copies)
    return images, (rng.permutation(source_count) % 2)[sources], np.array(sources)


def write_examples(directory, images, labels, sources, suffix="png"):
    """Write `directory/<a or b>/source<source>_<index>.<suffix>`, and return `directory`."""
    for index, (image, label, source) in enumerate(zip(images, labels, sources, strict=True)):
        path = Path(directory, "ab"[label], f"source{source}_{index}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    return Path(directory)
