"""LeNet-5 (LeCun et al., 1998) in its modern form: with ReLU, max pooling and full connectivity."""

from jaxcnn.models.convnet import Conv, ConvNet, Dense, Pool


class LeNet5(ConvNet):
    input_shape = (32, 32, 1)
    num_classes: int = 10
    convs: tuple[Conv, ...] = (Conv(6, kernel=5, pool=Pool()), Conv(16, kernel=5, pool=Pool()))
    dense: tuple[Dense, ...] = (Dense(120), Dense(84))
