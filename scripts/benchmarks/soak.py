"""Train through injected faults, and fail on a leak or diverged replicas. Linux, CPU ranks."""

import argparse
import logging
import random
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support import faults, releases, usage
from support.ranks import RankError, run_ranks
from support.workloads import engine, language
from support.workloads.job import print_on_rank_zero
from support.workloads.training import (
    Batch,
    Workload,
    are_replicas_identical,
    compute_held_out_loss,
)

_SEQUENCE_COUNT = 2
_SAMPLE_COUNT = 10
_CODECS = ("h264", "quant")
_MAX_GROWTH_MB = 10
_FAULTS: dict[str, Callable[[str], faults.Fault]] = {
    "encoder failures": faults.fail_encoder,
    "corrupt packets": lambda _: faults.corrupt_received_packet(),
    "blank decoders": faults.zero_decoder_output,
    "slow encoders": lambda codec: faults.delay_encoder(codec, 0.05),
    "overflows": nullcontext,
}


def list_raising_faults(codec: str) -> list[str]:
    """Return the faults that must raise. A failing video encoder falls back to quant instead."""
    names = ["corrupt packets", "blank decoders"]
    if codec == "quant":
        names.append("encoder failures")
    return names


class DDPLoop:
    def __init__(self, workload: Workload, codec: str) -> None:
        self.recoverable_faults = [*_FAULTS]
        self.model = DistributedDataParallel(workload.model, bucket_cap_mb=1)
        self._optimizer = workload.optimizer
        self._scaler = torch.amp.GradScaler("cpu", growth_interval=20)
        self.stats = vcllm_comm.register(self.model, grad_scaler=self._scaler, codec=codec).stats

    def step(self, loss: torch.Tensor) -> bool:
        """Take a step, and return whether the weights were updated."""
        scale = self._scaler.get_scale()
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return self._scaler.get_scale() >= scale


class DeepSpeedLoop:
    def __init__(self, workload: Workload, codec: str) -> None:
        self.recoverable_faults = [
            name for name in _FAULTS if name not in list_raising_faults(codec)
        ]
        releases.load_release()
        settings = {
            "train_micro_batch_size_per_gpu": _SEQUENCE_COUNT,
            "bf16": {"enabled": True, "check_grad_overflow": True},
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e6},
            "vcllm": {"weight_bits": 3, "codec": codec},
        }
        self.model = engine.build_engine(workload, settings, vcllm_comm.deepspeed.initialize)
        self.stats = self.model.vcllm.stats

    def step(self, loss: torch.Tensor) -> bool:
        self.model.backward(loss)
        self.model.step()
        return self.model.was_step_applied()


Loop = DDPLoop | DeepSpeedLoop


def run_checked_step(
    loop: Loop, codec: str, batch: Batch, fault: str | None, faulty_rank: int
) -> str | None:
    """Take a step with `fault` on `faulty_rank`. Return a message if the outcome is unexpected."""
    loss = loop.model(*batch)
    if fault == "overflows" and dist.get_rank() == faulty_rank:
        loss = loss * torch.inf
    try:
        with faults.inject_on_rank(faulty_rank, _FAULTS[fault](codec)) if fault else nullcontext():
            was_applied = loop.step(loss)
    except RuntimeError as error:
        if fault in list_raising_faults(codec) and "The reduction failed" in str(error):
            return None
        raise
    if fault in list_raising_faults(codec) or was_applied == (fault == "overflows"):
        return f"a step with {fault or 'no fault'} was {'applied' if was_applied else 'skipped'}"
    return None


def run_soak(
    loop_class: type[Loop], codec: str, step_count: int, fault_every: int
) -> tuple[str, list[str]]:
    """Train through faults, and return this rank's summary and its failure messages."""
    logging.disable(logging.WARNING)
    logging.getLogger("vcllm_comm").setLevel(logging.CRITICAL)
    torch.manual_seed(0)
    text = language.read_text(None)
    workload = language.create_gpt_workload(
        "small", text, step_count, torch.device("cpu"), _SEQUENCE_COUNT
    )
    workload = replace(workload, held_out=workload.held_out[::16])
    initial_loss = compute_held_out_loss(workload)
    loop = loop_class(workload, codec)
    generator = torch.Generator().manual_seed(dist.get_rank())
    rng = random.Random(0)
    injected: Counter[str] = Counter()
    samples, failures = [], []
    for step in range(1, step_count + 1):
        fault = None
        if step % fault_every == 0:
            fault = loop.recoverable_faults[injected.total() % len(loop.recoverable_faults)]
            injected[fault] += 1
        faulty_rank = rng.randrange(dist.get_world_size())
        batch = workload.draw_batch(generator)
        if failure := run_checked_step(loop, codec, batch, fault, faulty_rank):
            failures.append(failure)
        if step % (step_count // _SAMPLE_COUNT) == 0:
            if not are_replicas_identical(workload.model):
                failures.append(f"replicas differ at step {step}")
            samples.append(usage.measure_resources() | {"residual": loop.stats().carried_error})
            print_on_rank_zero(
                f"step {step:5}  " + "  ".join(f"{k} {v:.4g}" for k, v in samples[-1].items())
            )

    # The first samples are taken before every buffer and cache is allocated.
    for name, max_growth in {"MB": _MAX_GROWTH_MB, "threads": 0, "files": 0, "coders": 0}.items():
        early = max(sample[name] for sample in samples[:3])
        late = max(sample[name] for sample in samples[3:])
        if late > early + max_growth:
            failures.append(f"{name} rose from {early} to {late}")
    loss = compute_held_out_loss(workload)
    stats = loop.stats()
    if not loss < initial_loss or stats.compression_ratio < 2:
        failures.append("the loss did not fall, or compression_ratio is below 2")
    counts = ", ".join(f"{count} {name}" for name, count in injected.items())
    summary = (
        f"Injected with {codec}: {counts}\n"
        f"Loss {initial_loss:.3f} to {loss:.3f}; {stats.compression_ratio:.1f}x fewer bytes"
    )
    return summary, [f"Rank {dist.get_rank()}: {failure}." for failure in failures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--fault-every", type=int, default=10, help="steps; default: %(default)s")
    parser.add_argument("--ranks", type=int, default=2, help="default: %(default)s")
    parser.add_argument(
        "--codecs", nargs="+", choices=_CODECS, default=_CODECS, help="default: both"
    )
    parser.add_argument("--deepspeed", action="store_true", help="use ZeRO-2 instead of DDP")
    arguments = parser.parse_args()
    if arguments.steps < _SAMPLE_COUNT or arguments.fault_every < 2 or arguments.ranks < 2:
        parser.error(f"--steps must be {_SAMPLE_COUNT} or more, and the other options 2 or more")
    loop_class = DeepSpeedLoop if arguments.deepspeed else DDPLoop
    for codec in arguments.codecs:
        job = loop_class, codec, arguments.steps, arguments.fault_every
        try:
            results = run_ranks(run_soak, arguments.ranks, *job)
        except RankError as error:
            raise SystemExit(str(error)) from None
        summaries, failures_by_rank = zip(*results, strict=True)
        print(summaries[0], flush=True)
        if failures := [line for lines in failures_by_rank for line in lines]:
            raise SystemExit("\n".join(failures))
    print("Passed: no leaks, every fault had its expected outcome, and replicas are identical.")


if __name__ == "__main__":
    main()
