"""The hook's time and memory as a model grows, relative to plain DDP. Linux, two CPU ranks."""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from benchmarks.report import format_table
from support import usage
from support.ranks import run_ranks
from vcllm_comm.config import CODECS

_MODELS = ["7x1024", "70x1024", "210x1024", "900x96"]
_WARM_UP_STEPS = 2
_TIMED_STEPS = 5
_RESIDUAL_BYTES = {"float32": 4, "bfloat16": 2, "int4": 18 / 32}


class _Layers(nn.Module):
    """A model that costs almost nothing to train: every layer's gradient is its input."""

    def __init__(self, layer_count: int, width: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(width, width) for _ in range(layer_count))

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return torch.stack([weight.view(-1) @ gradient.view(-1) for weight in self.weights]).sum()


def measure_step(layer_count: int, width: int, settings: dict[str, Any]) -> tuple[float, float]:
    """Return the CPU seconds per step, and the peak memory in megabytes."""
    usage.disable_malloc_caching()
    torch.manual_seed(dist.get_rank())
    gradient = torch.empty(width, width)
    # With bucket views, DDP's own memory stays flat and does not hide the hook's peak.
    model = DistributedDataParallel(_Layers(layer_count, width), gradient_as_bucket_view=True)
    if settings:
        vcllm_comm.register(model, **settings)
    seconds = []
    for step in range(_WARM_UP_STEPS + _TIMED_STEPS):
        if step == _WARM_UP_STEPS:
            usage.reset_peak()
        model.zero_grad(set_to_none=False)
        started = time.process_time()
        model(gradient.normal_()).backward()
        seconds.append(time.process_time() - started)
    return statistics.median(seconds[_WARM_UP_STEPS:]), usage.read_memory_mb("VmHWM")


def parse_model_size(text: str) -> tuple[int, int]:
    layer_count, _, width = text.partition("x")
    return int(layer_count), int(width or 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers",
        type=parse_model_size,
        nargs="+",
        default=[*map(parse_model_size, _MODELS)],
        help=f"of 1024 x 1024 values, or of another width; default: {' '.join(_MODELS)}",
    )
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=["quant", "h264"])
    parser.add_argument("--state-dtype", choices=_RESIDUAL_BYTES, default="float32")
    arguments = parser.parse_args()
    rows = []
    for layer_count, width in tqdm(arguments.layers, disable=None):
        value_count = layer_count * width**2
        residual_mb = _RESIDUAL_BYTES[arguments.state_dtype] * value_count / 1e6
        baseline_seconds, baseline_mb = run_ranks(measure_step, 2, layer_count, width, {})[0]
        for codec in arguments.codecs:
            settings = {"codec": codec, "state_dtype": arguments.state_dtype}
            seconds, peak_mb = run_ranks(measure_step, 2, layer_count, width, settings)[0]
            nanoseconds = 1e9 * (seconds - baseline_seconds) / value_count
            scratch_mb = peak_mb - baseline_mb - residual_mb
            cells = f"{nanoseconds:.1f}", f"{residual_mb:.0f}", f"{scratch_mb:.0f}"
            rows.append([codec, f"{layer_count} of {width} x {width}", *cells])
    header = ["Codec", "Matrices", "CPU ns per value", "Residuals, MB", "Scratch, MB"]
    print(format_table(header, rows, label_count=2))


if __name__ == "__main__":
    main()
