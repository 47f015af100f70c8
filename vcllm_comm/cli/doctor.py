"""`vcllm-comm doctor`: tests each engine on this machine, and explains any failure."""

import argparse
import textwrap
from contextlib import closing
from typing import Any

import torch

from ..codec.encoder import RELATIVE, Encoder
from ..codec.engines.probe import check_round_trip, measure_throughput
from ..codec.engines.registry import BACKENDS, REGISTRY, CodecEntry
from ..codec.engines.select import list_candidates
from ..config import Config
from ..errors import EngineError

_TIMED_TILES = {"cpu": 1, "cuda": 16}


def add_command(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="test each engine with a round trip")
    parser.add_argument("--gpu", type=int, default=0, help="the GPU to try; default: 0")
    parser.add_argument("--require", choices=BACKENDS, help="exit with 1 unless this backend works")
    parser.set_defaults(run=run_doctor)


def select_device(gpu_index: int) -> torch.device:
    gpu_count = torch.cuda.device_count()
    if gpu_index and not 0 <= gpu_index < gpu_count:
        raise SystemExit(f"There is no GPU {gpu_index}: PyTorch sees {gpu_count}.")
    if gpu_count:
        torch.cuda.set_device(gpu_index)
    return torch.device("cuda", gpu_index) if gpu_count else torch.device("cpu")


def run_doctor(arguments: argparse.Namespace) -> int:
    device = select_device(arguments.gpu)
    gpu_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(
        f"PyTorch {torch.__version__}, {gpu_name}. Each engine encodes a packet and decodes it.\n"
    )

    working_entries = set()
    previous_message = None
    for entry in REGISTRY:
        try:
            print(f"{entry!s:14} works: {_measure_engine(entry, device)}")
        except EngineError as error:
            cause = "As above." if str(error) == previous_message else str(error)
            previous_message = str(error)
            print(textwrap.fill(f"{entry!s:14} fails: {cause}", 100, subsequent_indent=" " * 22))
        else:
            working_entries.add(entry)

    auto_names = [
        str(candidate)
        for candidate in list_candidates("auto", "auto", device)
        if candidate in working_entries
    ]
    if not auto_names:
        print("\nNo default engine works.")
        return 1
    print(f"\nFor tensors on {device}, auto takes {' if it keeps up, and else '.join(auto_names)}.")
    if (
        arguments.require
        and list_candidates(arguments.require, "auto", device)[0] not in working_entries
    ):
        return 1
    return 0


def _measure_engine(entry: CodecEntry, device: torch.device) -> str:
    bits = Config().bits
    tiles = ((1024, 1024),) * _TIMED_TILES[device.type]
    with closing(entry.open(device)) as codec:
        result = check_round_trip(codec, bits)
        encode_speed, decode_speed = (
            speed / 1e6 for speed in measure_throughput(Encoder(codec, bits, RELATIVE), tiles)
        )
    return (
        f"{result.snr_db:.1f} dB at {result.bits_per_value:.2f} bits; "
        f"encodes {encode_speed:,.0f} and decodes {decode_speed:,.0f} million values/s"
    )
