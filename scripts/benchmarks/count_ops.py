"""Counts the GPU and host work in one step of a 1.24B Llama. It needs Triton, but no GPU.

One rank runs `register` and then steps, with quant at bits=2, on meta tensors and in a process
group that sends nothing. A Triton launch counts as one operation, and so does an upload. The
framework's work is excluded. The last line is JSON.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from support.dry_run import META, DryRunCounters, simulate_gpu_job
from vcllm_comm.compat.fsdp import ParameterSpan
from vcllm_comm.fsdp.state import ShardedState, build_reducer
from vcllm_comm.methods.every_step import weight_gathers
from vcllm_comm.methods.local_steps.background import BackgroundSync
from vcllm_comm.methods.local_steps.fixed_schedule import FixedSchedule
from vcllm_comm.network import connect

Shape = tuple[int, ...]
Counts = dict[str, float]

_BLOCK: list[Shape] = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
_BLOCK += [(8192, 2048), (8192, 2048), (2048, 8192)]
_NORM: Shape = (2048,)
LLAMA_MODULES: list[list[Shape]] = [[(128256, 2048)], *[[*_BLOCK, _NORM, _NORM]] * 16, [_NORM]]
LLAMA = [shape for module in LLAMA_MODULES for shape in module]
_TIMED_STEPS = 40


class _Weights(nn.Module):
    """A model whose gradients arrive in reverse parameter order, as a real model's do."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.empty(shape, dtype=dtype, device=META) for shape in shapes
        )

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


def count_ddp_step(
    shapes: Sequence[Shape],
    machine_count: int,
    gpu_count: int = 1,
    dtype: torch.dtype = torch.float32,
    **settings: Any,
) -> Counts:
    """Count a step under DDP. With `local_steps`, it is the mean step of a round."""
    with simulate_gpu_job(machine_count, gpu_count) as counters:
        # With this setting DDP does not rebuild its buckets, which would read the device.
        model = DistributedDataParallel(
            _Weights(shapes, dtype), init_sync=False, find_unused_parameters=True
        )
        optimizer = torch.optim.SGD(model.parameters())
        state = vcllm_comm.register(model, optimizer=optimizer, **settings)
        if state.config.local_steps > 1:
            # DDP's all-reduce inside the machine needs a real process group.
            model.register_comm_hook(None, noop_hook)
        counted_reduce = counters.wrap_with_counting(vcllm_comm.HookState._reduce_bucket)
        original_start = BackgroundSync._submit_job

        def reduce_bucket(hook_state: vcllm_comm.HookState, bucket: dist.GradBucket) -> Any:
            counters.counts["waits_before_the_last_bucket"] = counters.counts["host_waits"]
            return counted_reduce(hook_state, bucket)

        def run_step() -> None:
            model().backward()
            optimizer.zero_grad()
            optimizer.step()

        with (
            mock.patch.object(vcllm_comm.HookState, "_reduce_bucket", reduce_bucket),
            mock.patch.object(
                FixedSchedule, "record_step", counters.wrap_with_counting(FixedSchedule.record_step)
            ),
            mock.patch.object(
                BackgroundSync,
                "_submit_job",
                lambda sync, job: _wait_for_future(
                    original_start(sync, counters.wrap_with_counting(job))
                ),
            ),
        ):
            return _measure_steps(counters, run_step, state, state.config.local_steps)


def count_sharded_step(
    modules: Sequence[Sequence[Shape]], machine_count: int, gpu_count: int = 1
) -> Counts:
    """Count a step of FSDP2 with `weight_bits=6`: two gathers and a reduce-scatter per module.

    FSDP2 does not run on meta tensors, so this makes the calls that it would make.
    """
    rank_count = machine_count * gpu_count
    config = vcllm_comm.Config(weight_bits=6)
    groups: list[Any] = [
        _create_fsdp_group(f"{i}", shapes, rank_count) for i, shapes in enumerate(modules)
    ]
    with simulate_gpu_job(machine_count, gpu_count) as counters:
        transport = connect.create_transport(None, META)
        reducer = build_reducer(nn.Module(), config, groups, transport)
        encoder = weight_gathers.create_weight_encoder(config, META, [torch.float32])
        assert encoder is not None
        reducer.connect(transport)
        state = ShardedState(reducer, groups, None)
        gathers = weight_gathers.WeightGathers(
            reducer, reducer.transport, encoder, state.prepare_step
        )

        def gather_weights(group: Any, is_backward: bool) -> None:
            with mock.patch.object(weight_gathers, "is_in_backward", lambda: is_backward):
                counters.wrap_with_counting(
                    lambda: gathers.start(group.parts, group.rows.view(-1))()
                )()

        def run_step() -> None:
            for group in groups:
                gather_weights(group, is_backward=False)
            for group in reversed(groups):
                gather_weights(group, is_backward=True)
                counters.wrap_with_counting(state.reduce_scatter)(group, group.rows, group.output)
            counters.counts["waits_before_the_last_bucket"] = counters.counts["host_waits"]
            counters.wrap_with_counting(state.end_step)()

        return _measure_steps(counters, run_step, state)


def _create_fsdp_group(prefix: str, shapes: Sequence[Shape], rank_count: int) -> SimpleNamespace:
    spans = [
        ParameterSpan(
            name=f"{prefix}.{index}",
            shape=shape,
            dtype=torch.float32,
            shard_length=-(-shape[0] // rank_count) * math.prod(shape[1:]),
            shard_dim=0,
            shard_shape=(),
            stacked_shape=shape,
        )
        for index, shape in enumerate(shapes)
    ]
    rows = torch.empty(rank_count, sum(span.shard_length for span in spans), device=META)
    return SimpleNamespace(
        spans=spans,
        active_spans=spans,
        parameters=[],
        get_gradients=dict,
        parts=tuple(
            weight_gathers.ParameterSegment(span.name, span.shape, span.shard_length)
            for span in spans
        ),
        rows=rows,
        output=torch.empty_like(rows[0]),
        dtypes={torch.float32},
        meshes=SimpleNamespace(is_hybrid=False),
    )


def _wait_for_future[T](future: Future[T]) -> Future[T]:
    """Wait for a background job, so that it is counted in the step that started it."""
    future.result()
    return future


def _measure_steps(
    counters: DryRunCounters,
    run_step: Callable[[], None],
    state: vcllm_comm.SyncMethod,
    period: int = 1,
) -> Counts:
    """Count the second round of `period` steps, since the first also uploads the plan's tables."""

    def run_round() -> float:
        counters.reset()
        for _ in range(period):
            run_step()
        return counters.seconds

    run_round()
    compile_count = counters.counts["compiles"]
    bytes_before = state.stats().bytes_sent
    persistent_bytes = counters.allocated_bytes
    run_round()
    names = "operations", "host_waits", "collectives", "waits_before_the_last_bucket"
    counts: Counts = {name: counters.counts[name] for name in names}
    scratch = counters.peak_bytes - min(persistent_bytes, counters.allocated_bytes)
    counts["bytes_sent"] = state.stats().bytes_sent - bytes_before
    counters.should_count_operations = False
    round_seconds = [run_round() for _ in range(math.ceil(_TIMED_STEPS / period))]
    counts["host_ms"] = round(1000 * min(round_seconds), 1)
    if period > 1:
        counts = {name: round(value / period, 1) for name, value in counts.items()}
    return counts | {"scratch_mb": round(scratch / 1e6), "compiles_after_set_up": compile_count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=2, help="default: 2")
    parser.add_argument("--gpus", type=int, default=1, help="on each machine; default: 1")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--local-steps", type=int, default=1, help="count a round's mean step")
    mode.add_argument("--sharded", action="store_true", help="count FSDP2 instead of DDP")
    arguments = parser.parse_args()
    machine_count, gpu_count = arguments.machines, arguments.gpus
    local_steps = arguments.local_steps
    if min(machine_count, gpu_count, local_steps) < 1 or machine_count * gpu_count < 2:
        parser.error("each option must be 1 or more, and --machines times --gpus 2 or more")
    value_count = sum(map(math.prod, LLAMA))
    print(f"One rank of {machine_count} machines x {gpu_count} GPUs, {value_count:,} parameters:")
    if arguments.sharded:
        print(json.dumps(count_sharded_step(LLAMA_MODULES, machine_count, gpu_count)))
    else:
        print(json.dumps(count_ddp_step(LLAMA, machine_count, gpu_count, local_steps=local_steps)))


if __name__ == "__main__":
    main()
