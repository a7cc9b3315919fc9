"""The networks of the five Keras tutorials, and the dense baseline, as settings of `ConvNet`."""

from typing import Literal

from jaxcnn.models.convnet import Conv, ConvNet, Dense, Pool


class Cifar10Net(ConvNet):
    input_shape = (32, 32, 3)
    num_classes: int = 10
    convs: tuple[Conv, ...] = (Conv(32, pool=Pool()), Conv(64, pool=Pool()))
    dense: tuple[Dense, ...] = (Dense(64),)


class Cifar10DeepNet(ConvNet):
    input_shape = (32, 32, 3)
    num_classes: int = 10
    convs: tuple[Conv, ...] = (Conv(32, pool=Pool()), Conv(64, pool=Pool()), Conv(128))
    dense: tuple[Dense, ...] = (Dense(32),)


class MnistNet(ConvNet):
    input_shape = (28, 28, 1)
    num_classes: int = 10
    convs: tuple[Conv, ...] = (Conv(32), Conv(64, pool=Pool(), dropout=0.25))
    dense: tuple[Dense, ...] = (Dense(128, dropout=0.5),)


class CatsDogsNet(ConvNet):
    input_shape = (64, 64, 3)
    num_classes: int = 2
    convs: tuple[Conv, ...] = (Conv(32, pool=Pool()), Conv(32, pool=Pool()))
    dense: tuple[Dense, ...] = (Dense(128),)
    head: Literal["softmax", "sigmoid"] = "sigmoid"


class ArabicNet(ConvNet):
    input_shape = (32, 32, 1)
    num_classes: int = 28
    convs: tuple[Conv, ...] = (
        Conv(32, kernel=5, padding="same"),
        Conv(32, kernel=5, padding="same", pool=Pool(), dropout=0.25),
        Conv(64, padding="same"),
        Conv(64, padding="same", pool=Pool(), dropout=0.25),
    )
    dense: tuple[Dense, ...] = (Dense(256), Dense(256, dropout=0.5))


class DenseBaseline(ConvNet):
    """A multilayer perceptron: the baseline of the CIFAR-10 tutorial."""

    num_classes: int = 10
    dense: tuple[Dense, ...] = (Dense(512), Dense(256))
