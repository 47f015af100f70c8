"""Shared by the training scripts: options, process group set-up and progress output."""

import argparse
import gc
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

import vcllm_comm

from . import language
from .training import Workload

_PROGRESS_LINES = 10


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options that choose the workload to `parser`, and parse the command line."""
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--size", choices=language.SIZES, default="small", help="default: small")
    model.add_argument("--model", help="fine-tune this Hugging Face causal model instead")
    parser.add_argument("--steps", type=int, default=300, help="default: 300")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"launch with: torchrun --standalone --nproc-per-node 2 scripts/{parser.prog}")
    return arguments


@contextmanager
def open_process_group() -> Iterator[torch.device]:
    """Initialise the process group. Exit without a traceback on ConfigError or EngineError."""
    device = _init_process_group()
    try:
        yield device
    except (vcllm_comm.ConfigError, vcllm_comm.EngineError) as error:
        raise SystemExit(str(error)) from None
    finally:
        gc.collect()  # The models also reference the process group.
        dist.destroy_process_group()


def _init_process_group() -> torch.device:
    gpu_count = torch.cuda.device_count()
    if not gpu_count:
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpu_count)
    torch.cuda.set_device(device)
    # NCCL does not support two ranks on one GPU.
    if gpu_count >= int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    return device


def create_workload(
    arguments: argparse.Namespace, device: torch.device, sequences: int | None = None
) -> Workload:
    text = language.read_text(arguments.text)
    torch.manual_seed(arguments.seed)
    if arguments.model:
        return language.create_fine_tuning_workload(
            arguments.model, text, arguments.steps, device, sequences
        )
    return language.create_gpt_workload(arguments.size, text, arguments.steps, device, sequences)


def print_on_rank_zero(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def run_with_progress(losses: Iterable[float], step_count: int) -> float:
    """Run the training loop `losses`, printing its progress. Return the elapsed seconds."""
    start_time = time.perf_counter()
    for step, loss in enumerate(losses, start=1):
        if step % max(1, step_count // _PROGRESS_LINES) == 0:
            seconds = time.perf_counter() - start_time
            print_on_rank_zero(f"  step {step:4}/{step_count}  loss {loss:.3f}  {seconds:4.0f} s")
    return time.perf_counter() - start_time
