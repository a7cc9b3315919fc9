"""Estimate the training time of the airbench Muon recipe (Jordan, 2024) in PyTorch on this CPU.

    python benchmarks/airbench_step.py    # with any Python that has torch

It times a few steps of that network, batch and optimizer on noise, and extrapolates to the recipe's 200.
It omits augmentation, which favors PyTorch, and does not check the recipe's published 94%.
"""

import ctypes
import statistics
import time
from collections.abc import Iterable

import torch
from torch import nn

BATCH_SIZE, STEPS, TIMED_STEPS = 2000, 200, 5
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def build_network() -> nn.Module:
    def build_norm_gelu(width: int) -> list[nn.Module]:
        norm = nn.BatchNorm2d(width, momentum=0.4)
        norm.weight.requires_grad = False
        return [norm, nn.GELU()]

    layers = [nn.Conv2d(3, 24, 2).requires_grad_(False), nn.GELU()]
    for in_channels, width in ((24, 64), (64, 256), (256, 256)):
        layers += [nn.Conv2d(in_channels, width, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += build_norm_gelu(width)
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), *build_norm_gelu(width)]
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False))


class Muon(torch.optim.SGD):
    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        trainable = [weight for weight in weights if weight.requires_grad]
        super().__init__(trainable, 1e-3, momentum=0.6, nesterov=True)

    def step(self) -> None:
        for weight in self.param_groups[0]["params"]:
            if weight.ndim == 4:
                gradient = weight.grad.flatten(1)
                update = orthogonalize_matrix(gradient.bfloat16() if weight.is_cuda else gradient)
                weight.grad.copy_(update.reshape(weight.shape))
        super().step()


def measure_step_seconds(*, bfloat16: bool) -> float:
    model = build_network().to(memory_format=torch.channels_last)
    optimizer = Muon(model.parameters())
    images = torch.randn(BATCH_SIZE, 3, 32, 32).to(memory_format=torch.channels_last)
    labels, times = torch.randint(10, (BATCH_SIZE,)), []
    for _ in range(1 + TIMED_STEPS):
        start_time = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, bfloat16):
            nn.functional.cross_entropy(model(images), labels, label_smoothing=0.2).backward()
            optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start_time)
    return statistics.fmean(times[1:])


def orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    matrix = matrix / matrix.norm()
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


if __name__ == "__main__":
    libc = ctypes.CDLL(None)  # keep freed memory, as jaxcnn does
    libc.mallopt(M_MMAP_MAX, 0), libc.mallopt(M_TRIM_THRESHOLD, -1)
    seconds = measure_step_seconds(bfloat16=torch.ops.mkldnn._is_mkldnn_bf16_supported())
    print(f"{BATCH_SIZE / seconds:.0f} images per second: {STEPS * seconds:.0f} s for the recipe")
