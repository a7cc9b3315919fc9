"""Models with other widths, image sizes and layers than the built-in ones."""

import flax.linen as nn
import jax

from jaxcnn.models import Conv, ConvNet, Dense, Pool


class Narrow(ConvNet):
    input_shape = (24, 40, 1)
    num_classes: int = 5
    convs: tuple[Conv, ...] = (Conv(6, pool=Pool()), Conv(12, pool=Pool()), Conv(20))
    dense: tuple[Dense, ...] = (Dense(50),)


class Wide(ConvNet):
    input_shape = (75, 75, 3)
    num_classes: int = 100
    convs: tuple[Conv, ...] = tuple(
        Conv(width, padding="same", pool=Pool(3, 2), batch_norm=True) for width in (72, 200, 330)
    )


class Strided(ConvNet):
    input_shape = (150, 150, 3)
    num_classes: int = 7
    convs: tuple[Conv, ...] = (
        Conv(24, kernel=7, stride=2, pool=Pool(kind="average")),
        Conv(48, kernel=4, stride=2),
        Conv(96, kernel=1, pool=Pool(3, kind="average")),
    )


class Spectrogram(ConvNet):
    input_shape = (40, 101, 1)
    num_classes: int = 12
    convs: tuple[Conv, ...] = tuple(
        Conv(width, kernel, padding="same", pool=Pool(), batch_norm=True)
        for width, kernel in ((20, 5), (40, 3), (56, 3))
    )
    dense: tuple[Dense, ...] = (Dense(96),)


class Pointwise(ConvNet):
    """Similar to Network in Network (Lin, Chen and Yan, 2013)."""

    input_shape = (36, 36, 3)
    num_classes: int = 20
    convs: tuple[Conv, ...] = (
        Conv(80, 5, padding="same"),
        Conv(48, 1, pool=Pool(3, 2)),
        Conv(96, 5, padding="same"),
        Conv(96, 1, pool=Pool(3, 2, "average")),
        Conv(112, padding="same"),
        Conv(20, 1),
    )


class Separable(nn.Module):
    """A custom module, similar to MobileNet, with GroupNorm and SiLU."""

    input_shape = (64, 64, 3)
    num_classes: int = 10
    blocks = ((64, 1), (128, 2), (128, 1), (256, 2))  # (width, stride)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.silu(nn.Conv(32, (3, 3), 2, 1)(x))
        for width, stride in self.blocks:
            x = nn.Conv(x.shape[-1], (3, 3), stride, 1, feature_group_count=x.shape[-1])(x)
            x = nn.silu(nn.GroupNorm(8)(nn.Conv(width, (1, 1))(x)))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


MODELS = {
    model_type.__name__.lower(): model_type()
    for model_type in (Narrow, Wide, Strided, Separable, Spectrogram, Pointwise)
}
