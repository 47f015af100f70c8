"""A convolutional network under SGD with momentum, on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from .training import Batch, Workload

_TRAINING_IMAGES = 1200
_IMAGES_PER_RANK = 16


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_create_convolution(1, 32),
            *_create_convolution(32, 64),
            nn.MaxPool2d(2),
            *_create_convolution(64, 64),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.layers(images), labels)


def _create_convolution(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.GroupNorm(8, out_channels),
        nn.ReLU(),
    ]


def create_digits_workload(steps: int) -> Workload:
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    labels = torch.tensor(data.target)
    model = ConvNet()

    def draw_batch(generator: torch.Generator) -> Batch:
        indices = torch.randint(_TRAINING_IMAGES, (_IMAGES_PER_RANK,), generator=generator)
        return images[indices], labels[indices]

    held_out = zip(*(part[_TRAINING_IMAGES:].split(64) for part in (images, labels)), strict=True)
    return Workload(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4),
        draw_batch=draw_batch,
        held_out=list(held_out),
        steps=steps,
        warm_up_steps=steps // 10,
        clip_norm=None,
    )
