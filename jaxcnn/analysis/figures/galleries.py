"""Figures that are grids of images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcnn import data
from jaxcnn.analysis import filters, panels, walkthrough
from jaxcnn.analysis.figures.canvas import LIGHT_GRAY, create_figure, get_text_properties, truncate_name
from jaxcnn.analysis.gradcam import GradCam
from jaxcnn.analysis.pictures import Panel, to_image
from jaxcnn.analysis.summary import summarize
from jaxcnn.augment import Augmentation
from jaxcnn.errors import InputError
from jaxcnn.runs import Run
from jaxcnn.tasks import Scores

_GAP, _LINE_HEIGHT, _HEADING_HEIGHT, _CHARACTER_WIDTH = 0.1, 0.16, 0.3, 0.075  # inches
_MAX_ANNOTATED_SIDE = 7


def gallery(groups: Mapping[str, Sequence[Panel]], *, columns: int = 8, width: float = 1.0) -> Figure:
    """Draw rows of captioned images.

    Args:
        groups: the panels under each heading.
        columns: the maximum number of panels in a row.
        width: of each panel, in inches.
    """
    groups = {heading: group for heading, group in groups.items() if group}
    columns = min(columns, max(map(len, groups.values()), default=1))
    headings, positions, top = [], [], _GAP
    for heading, group in groups.items():
        if heading:
            headings.append((heading, top := top + _HEADING_HEIGHT))
        for start in range(0, len(group), columns):
            row = group[start : start + columns]
            height = width * min(max(len(panel.pixels) / panel.pixels.shape[1] for panel in row), 1.5)
            positions += [(panel, _GAP + i * (width + _GAP), top, height) for i, panel in enumerate(row)]
            top += height + _LINE_HEIGHT * max(len(panel.caption) for panel in row) + _GAP

    # Positions are explicit, in inches from the top left: a layout engine takes seconds for so many axes.
    right = max(_GAP + columns * (width + _GAP), 4)
    figure = create_figure(right, top, layout="none")
    for heading, y in headings:
        text = truncate_name(heading, int(right / _CHARACTER_WIDTH))
        figure.text(_GAP / right, 1 - (y - _GAP) / top, text, fontsize=10, **get_text_properties())
    for panel, x, y, height in positions:
        axes = figure.add_axes((x / right, 1 - (y + height) / top, width / right, height / top))
        axes.imshow(to_image(panel.pixels, 600).convert("RGB"))
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_color(LIGHT_GRAY)
        caption = "\n".join(truncate_name(line, int(width / _CHARACTER_WIDTH)) for line in panel.caption)
        axes.set_xlabel(caption, fontsize=8, labelpad=3, **get_text_properties())
        _annotate_pixels(axes, panel)
    return figure


def filter_steps(
    image: Any, kernels: Sequence[Any] = tuple(filters.KERNELS), *, threshold: float = 0.5, **geometry: Any
) -> Figure:
    """Draw an image's color planes, then its convolution, ReLU and pooling with each kernel.

    Args:
        image: (H, W), (H, W, 1) or (H, W, 3).
        kernels: each in a form that `filters.convolve` accepts.
        threshold: the luma, from 0 to 1, above which the binary image is white.
        **geometry: the convolution's `stride` and `padding`, and the pooling's `pool` and `pool_stride`.
    """
    steps = walkthrough.build_plane_panels(image, threshold) | walkthrough.build_kernel_panels(
        image, kernels, **geometry
    )
    return gallery(steps, width=1.8)


def mistakes(
    run: Run, split: data.Split, scores: Scores, count: int = 12, layer: str | None = None
) -> Figure:
    """Draw the most confident misclassifications, each beside its Grad-CAM heat map.

    Args:
        run: the model to explain.
        split: the images.
        scores: the scores of `run` on `split`.
        count: the maximum number of images.
        layer: as for `GradCam`.
    """
    grad_cam = GradCam(run, layer)
    if not (group := panels.build_error_panels(grad_cam, split, scores, count)):
        return _draw_message(f"No mistakes on the {scores.split} split.")
    return gallery({f"The most confident mistakes, with {grad_cam}": group}, columns=4, width=2.2)


def samples(dataset: data.Dataset, augment: Augmentation | None = None, count: int = 8) -> Figure:
    """Draw training images from each class in turn.

    Args:
        dataset: its training split is sampled.
        augment: if set, three random augmentations are drawn below each image.
        count: the number of images.
    """
    originals = panels.build_sample_panels(dataset.train, dataset.classes, count)
    if augment is None:
        return gallery({"": originals})
    variants = panels.build_augmented_panels(originals, augment, dataset.preprocessing, variant_count=3)
    augmented = [panel for row in zip(*variants, strict=True) for panel in row]
    return gallery({"Before augmentation": originals, "After": augmented}, columns=len(originals))


def first_filters(run: Run, count: int = 64) -> Figure:
    """Draw up to `count` filters of the first layer of `run`. Zero is mid-gray."""
    group = panels.build_filter_panels(run, summarize(run), count)
    return gallery(group, columns=16, width=0.5) if group else _draw_message("No layer has filters.")


def feature_maps(run: Run, picture: Any, count: int = 16, layers: Sequence[str] | None = None) -> Figure:
    """Draw the channels with the highest spatial variance, for one image.

    Args:
        run: the model.
        picture: a path, a PIL image or an array.
        count: the maximum number of channels per layer.
        layers: by default, the first, middle and last layers whose output has height and width.
    """
    if len(images := run.preprocessing.read(picture)) != 1:
        raise InputError(f"`picture` must be one image, not {len(images)}.")
    outputs = panels.compute_feature_maps(run, images[0], layers)
    return gallery({"Input": [Panel(images[0])], **panels.build_feature_map_panels(outputs, count)})


def _annotate_pixels(axes: Axes, panel: Panel) -> None:
    if panel.numbers is None or max(panel.numbers.shape) > _MAX_ANNOTATED_SIDE:
        return
    for (row, column), number in np.ndenumerate(panel.numbers):
        color = "black" if panel.pixels[row, column].mean() > 110 else "white"
        size = min(42 / max(panel.numbers.shape), 10)
        axes.text(column, row, f"{round(number, 2):g}", color=color, fontsize=size, ha="center", va="center")


def _draw_message(text: str) -> Figure:
    figure = create_figure(4, 0.6)
    figure.text(0.5, 0.5, text, ha="center", va="center")
    return figure
