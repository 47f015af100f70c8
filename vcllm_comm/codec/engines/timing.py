"""The timing loop and the sample matrices that the probe, `bench` and `selftest` use."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import torch

SAMPLE_RANK = 4
SAMPLE_NOISE_STD = 0.1


def time_stages(
    stages: Sequence[Callable[[], object]],
    device: torch.device | None,
    prepare: Callable[[], object],
    repeat_count: int = 3,
    reduce_seconds: Callable[[float], float] = float,
) -> list[float]:
    """Run `stages` in order, once to warm up and `repeat_count` times more.

    Return each stage's median seconds, excluding the warm-up.

    Args:
        stages: The functions to time.
        device: The device to synchronise before and after each stage. Pass None if each stage
            blocks on its own result, so that work on other CUDA streams is not timed.
        prepare: Called untimed before each run of `stages`.
        repeat_count: The number of runs after the warm-up.
        reduce_seconds: Applied to every measurement, such as to take the maximum over ranks.
    """
    runs = []
    for _ in range(1 + repeat_count):
        prepare()
        runs.append([reduce_seconds(_time_call(stage, device)) for stage in stages])
    return [median(seconds) for seconds in zip(*runs[1:], strict=True)]


def _time_call(function: Callable[[], object], device: torch.device | None) -> float:
    _synchronize_device(device)
    start_time = time.perf_counter()
    function()
    _synchronize_device(device)
    return time.perf_counter() - start_time


def _synchronize_device(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda":
        torch.cuda.synchronize(device)


def create_noisy_sample(row_count: int, column_count: int) -> torch.Tensor:
    """Return a CPU matrix of rank `SAMPLE_RANK`, plus Gaussian noise of `SAMPLE_NOISE_STD`.

    The values are deterministic, and the global random state is unchanged.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = (row_count, SAMPLE_RANK, 1), (SAMPLE_RANK, column_count), (row_count, column_count)
    left, right, noise = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in shapes
    )
    return SAMPLE_NOISE_STD * noise + (left.sign() * right.sign()).sum(1) / SAMPLE_RANK**0.5


def create_decaying_sample(
    shape: Sequence[int], rank: int, device: torch.device, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Return a random matrix whose `rank` singular values decay as 1/k, like a gradient's."""
    random_device = device if generator is None else generator.device
    left, right = (
        torch.randn(side, rank, generator=generator, device=random_device).to(device)
        for side in shape
    )
    weights = 1 / torch.arange(1, rank + 1, device=device)
    return (left * weights) @ right.T
