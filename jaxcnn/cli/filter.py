from pathlib import Path
from typing import Annotated

import typer

from jaxcnn import terminal

_KERNEL_HELP = (
    "sobel-vertical, sobel-horizontal, blur, sharpen, or rows like '1,0,-1; 2,0,-2; 1,0,-1'. "
    "Repeatable. Default: those four."
)


def filter(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="An image file.")],
    out: Annotated[Path, typer.Option(metavar="PNG", help="The figure: .png, .svg or .pdf.")],
    kernel: Annotated[list[str] | None, typer.Option(metavar="NAME_OR_ROWS", help=_KERNEL_HELP)] = None,
    stride: Annotated[int, typer.Option(min=1, help="Convolution stride.")] = 1,
    padding: Annotated[int, typer.Option(min=0, max=1024, help="Zero padding on every side.")] = 0,
    pool: Annotated[int, typer.Option(min=1, help="Pooling window size.")] = 2,
    pool_stride: Annotated[int | None, typer.Option(min=1, help="Pooling stride. Default: --pool.")] = None,
    threshold: Annotated[float, typer.Option(help="Binarization threshold, from 0 to 1.")] = 0.5,
    size: Annotated[int, typer.Option(min=1, metavar="PX", help="Downsample to at most this size.")] = 512,
) -> None:
    """Plot an image's channels, and the outputs of convolution, ReLU and pooling."""
    from jaxcnn.analysis import figures, filters, pictures

    figure = figures.filter_steps(
        pictures.read_display_image(image, size),
        kernel or tuple(filters.KERNELS),
        threshold=threshold,
        stride=stride,
        padding=padding,
        pool=pool,
        pool_stride=pool_stride,
    )
    figures.save(figure, out)
    terminal.print_line(out)
