"""Counts the bytes of device memory that the codec moves per value. It needs Triton, but no GPU.

The GPU's kernels run in Triton's interpreter, through one rank's work in a step on two machines,
with quant at bits=2 and tiles of 1,024 by 1,024. Each launch counts the 32-byte sectors that it
reads, and those that it writes, once each. The last line is JSON.
"""

import argparse
import json
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))

from support import interpreter  # isort: skip

import torch

from vcllm_comm import Config
from vcllm_comm.cli.selftest import timing
from vcllm_comm.codec.engines import select
from vcllm_comm.exchange import plan

_TILE_SIDE = 1024


def count_bytes_by_kernel(tile_count: int) -> dict[str, float]:
    """Return the bytes per value in the second step, whose rate control is warmed up."""
    with (
        interpreter.use_interpreted_kernels(lanes_per_program=1024 * tile_count),
        mock.patch.object(select, "check_round_trip"),
        mock.patch.object(timing, "_SHAPES", [(_TILE_SIDE, _TILE_SIDE)]),
        mock.patch.object(plan, "_MIN_TILE_VALUES", _TILE_SIDE**2),
        mock.patch.dict(plan.LIMITS, cpu=plan.LIMITS["cuda"]),
    ):
        torch.manual_seed(0)
        gradients = timing.Gradients(torch.device("cpu"), 2 * tile_count * _TILE_SIDE**2)
        step = timing.create_codec_step(gradients.tensors, Config(codec="quant"))
        for _ in range(2):
            gradients.refill()
            interpreter.moved_bytes.clear()
            step()
    return {name: size / gradients.size for name, size in interpreter.moved_bytes.most_common()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=4, help="in a packet; default: 4")
    arguments = parser.parse_args()
    if arguments.tiles < 1 or arguments.tiles.bit_count() > 1:
        parser.error("--tiles must be a power of two")
    by_kernel = count_bytes_by_kernel(arguments.tiles)
    for name, size in by_kernel.items():
        print(f"{name:16} {size:6.2f}")
    print(json.dumps({"bytes_per_value": round(sum(by_kernel.values()), 1)}))


if __name__ == "__main__":
    main()
