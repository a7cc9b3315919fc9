"""Optimized PyTorch: channels last, a fused optimizer, and pooling before ReLU."""

from collections.abc import Callable

import torch
import torchvision
from torch import nn

from benchmarks import airbench_step
from benchmarks.frameworks import Case, Workload
from benchmarks.frameworks.custom_models import Separable
from jaxcnn import models
from jaxcnn.pretrained_weights.families import PUBLISHED

_OPTIMIZERS = {
    "adam": lambda weights, graph: torch.optim.Adam(weights, fused=True, capturable=graph),
    "sgd": lambda weights, graph: torch.optim.SGD(weights, 0.01, fused=True),
    "muon": lambda weights, graph: airbench_step.Muon(weights),
    # RMSprop has no fused form.
    "rmsprop": lambda weights, graph: torch.optim.RMSprop(weights, 1e-3, 0.9, foreach=True, capturable=graph),
}


def get_platform() -> str:
    return "gpu" if torch.cuda.is_available() else "cpu"


def build_torch_model(case: Case) -> nn.Module:
    model = case.model
    if isinstance(model, models.FastNet):
        return airbench_step.build_network()
    if isinstance(model, Separable):
        return _build_separable(model)
    if isinstance(model, models.ResNet):
        network = torchvision.models.get_model(f"resnet{model.depth}", num_classes=model.num_classes)
        if model.design == "cifar":
            network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        return network
    if case.name in PUBLISHED:
        return _build_timm_model(case)
    layers = []
    for conv in model.convs:
        layers.append(
            nn.LazyConv2d(conv.filters, conv.kernel, conv.stride, conv.padding, bias=not conv.batch_norm)
        )
        layers += [nn.LazyBatchNorm2d()] if conv.batch_norm else []
        if conv.pool is None:
            layers.append(nn.ReLU(inplace=True))
        elif conv.pool.kind == "max":
            layers += [nn.MaxPool2d(conv.pool.size, conv.pool.stride), nn.ReLU(inplace=True)]
        else:
            layers += [nn.ReLU(inplace=True), nn.AvgPool2d(conv.pool.size, conv.pool.stride)]
        layers.append(nn.Dropout(conv.dropout))
    layers.append(nn.Flatten())
    for dense in model.dense:
        layers += [nn.LazyLinear(dense.width), nn.ReLU(inplace=True), nn.Dropout(dense.dropout)]
    return nn.Sequential(*layers, nn.LazyLinear(1 if model.head == "sigmoid" else model.num_classes))


def _build_timm_model(case: Case) -> nn.Module:
    import timm

    return timm.create_model(PUBLISHED[case.name].removeprefix("timm/"), num_classes=case.model.num_classes)


def _build_separable(model: Separable) -> nn.Module:
    layers, channels = [nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU()], 32
    for width, stride in model.blocks:
        layers += [nn.Conv2d(channels, channels, 3, stride, 1, groups=channels)]
        layers += [nn.Conv2d(channels, width, 1), nn.GroupNorm(8, width), nn.SiLU()]
        channels = width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, model.num_classes)
    )


def prepare_step(case: Case, bfloat16: bool, compiled: bool, graph: bool) -> Workload:
    """With `graph`, the whole step is replayed as a CUDA graph, which removes Python's overhead."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    images, labels = (torch.from_numpy(array).to(device) for array in case.generate_examples(case.batch_size))
    images = images.permute(0, 3, 1, 2) / 255  # channels last
    network = build_torch_model(case).to(device).train(case.train_mode)
    is_binary = network(images).shape[1] == 1  # this call also initializes the lazy layers
    network = network.to(memory_format=torch.channels_last)
    optimizer = _OPTIMIZERS[case.optimizer](network.parameters(), graph)

    def compute_loss(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, bfloat16, cache_enabled=not graph):
            if is_binary:
                return nn.functional.binary_cross_entropy_with_logits(network(images)[:, 0], labels.float())
            return nn.functional.cross_entropy(network(images), labels)

    if compiled:
        torch.compiler.reset()
        compute_loss = torch.compile(compute_loss, dynamic=False)

    def train_step() -> None:
        optimizer.zero_grad()
        compute_loss(images).backward()
        optimizer.step()

    run = _capture_cuda_graph(train_step) if graph else train_step

    def run_workload() -> int:
        for _ in range(case.steps):
            run()
        if device == "cuda":
            torch.cuda.synchronize()
        return case.steps * case.batch_size

    return run_workload


def prepare_inference(case: Case, bfloat16: bool, batch_size: int) -> Workload:
    """timm's network, on preprocessed floats. PyTorch can fold the BatchNorm of ResNets only."""
    from torch.fx.experimental.optimization import fuse

    device, network = "cuda" if torch.cuda.is_available() else "cpu", _build_timm_model(case).eval()
    network = fuse(network) if case.name.startswith("resnet") else network
    network = network.to(device, memory_format=torch.channels_last)
    pixels, _ = case.generate_examples(2 * case.batch_size)
    images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255

    @torch.inference_mode()
    @torch.autocast(device, torch.bfloat16, bfloat16)
    def run_workload() -> int:
        return sum(len(network(batch).softmax(1).cpu()) for batch in images.split(batch_size))

    return run_workload


def _capture_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # cuDNN and the optimizer initialize before the capture
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.step = step  # a graph holds only the addresses of the step's tensors
    return graph.replay
