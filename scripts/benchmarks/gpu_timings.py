"""The timed sections of `gpu_report.py`: each kernel, and real training steps."""

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import vcllm_comm
from support.mirror_group import MirrorGroup, init_mirror_group
from vcllm_comm.cli.selftest import timing


class Llama(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


class Workload(NamedTuple):
    llama: Llama
    batch_shape: tuple[int, int]
    required_gigabytes: float


WORKLOADS = {
    "1.24B": Workload(Llama(2048, 8192, 16, 32, 8, 128_256), (4, 2048), 64),
    "135M": Workload(Llama(576, 1536, 30, 9, 3, 49_152), (4, 2048), 20),
    "tiny": Workload(Llama(64, 128, 2, 2, 2, 512), (2, 16), 0),
}
LINK_GIGABITS = {"unlimited": math.inf, "100": 100, "25": 25, "10": 10}
HOOKS = {"no-op": debugging_hooks.noop_hook, "bf16": default_hooks.bf16_compress_hook}
DEFAULT = "default"

_BYTES_PER_VALUE = 12
_WARMUP_STEPS = 3
_MIN_REPEATS, _MAX_REPEATS = 3, 9
_TIMING_SECONDS = 2.0


def choose_sizes(free_bytes: int) -> tuple[list[float], list[str]]:
    """Return the value counts and the workloads that fit in a GPU's free memory."""
    names = [n for n in ("1.24B", "135M") if 1e9 * WORKLOADS[n].required_gigabytes <= free_bytes]
    return [min(1e9, free_bytes / _BYTES_PER_VALUE), 1e7], names or ["tiny"]


def time_kernels(device: torch.device, value_count: float) -> dict[str, Any]:
    """Time one rank's encoding and decoding of a step with quant, and each kernel in it."""
    source = torch.randn(int(min(value_count, 1 << 28)), device=device)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / _time_median(device, lambda: target.copy_(source))
    source = target = torch.empty(0)

    gradients = timing.Gradients(device, value_count)
    step = timing.create_codec_step(gradients.tensors, vcllm_comm.Config(codec="quant"))
    seconds = _time_median(device, step, gradients.refill)
    gradients.refill()
    _synchronize_device(device)
    is_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as trace:
        step()
        _synchronize_device(device)
    microseconds, launches = Counter[str](), Counter[str]()
    for event in trace.events():
        if event.device_type.name == device.type.upper():
            # Triton's kernels have plain names, and PyTorch's have C++ signatures.
            name = event.name if event.name.isidentifier() or not is_gpu else "torch"
            microseconds[name] += event.device_time if is_gpu else event.self_cpu_time_total
            launches[name] += 1
    return {
        "values": gradients.size,
        "copy_bytes_per_second": copy_rate,
        "step_ms": 1e3 * seconds,
        "kernels": [
            {"name": name, "launches": launches[name], "ms": total / 1e3}
            for name, total in microseconds.most_common()
        ],
    }


def time_training(device: torch.device, workload_names: list[str]) -> Iterator[dict[str, Any]]:
    """Time a training step with each hook, as one of two machines, at each link rate."""
    group = init_mirror_group(device)
    for name in workload_names:
        for method in (*HOOKS, DEFAULT):
            row = _time_method(group, device, WORKLOADS[name], method)
            yield {"model": name, "method": method} | row
            gc.collect()


def _time_method(
    group: MirrorGroup, device: torch.device, workload: Workload, method: str
) -> dict[str, Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(**workload.llama._asdict(), tie_word_embeddings=True, use_cache=False)
    with device:
        module = LlamaForCausalLM(config)
    model = DistributedDataParallel(
        module, gradient_as_bucket_view=True, init_sync=False, broadcast_buffers=False
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    group.gigabits = math.inf
    started = time.perf_counter()
    state = vcllm_comm.register(model) if method == DEFAULT else None
    if state is None:
        model.register_comm_hook(None, HOOKS[method])
    row: dict[str, Any] = {"setup_seconds": time.perf_counter() - started, "step_ms": {}}
    is_gpu = device.type == "cuda"

    def train_step() -> None:
        tokens = torch.randint(config.vocab_size, workload.batch_shape, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_gpu):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(_WARMUP_STEPS):
        bytes_before = group.bytes_sent
        train_step()
    row["bytes_sent"] = group.bytes_sent - bytes_before
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    for label, gigabits in LINK_GIGABITS.items():
        group.gigabits = gigabits
        row["step_ms"][label] = 1e3 * _time_median(device, train_step, warmup_count=0)
    row["peak_bytes"] = torch.cuda.max_memory_allocated() if is_gpu else 0
    if state is not None:
        stats = state.stats()
        row |= {"engine": stats.engine, "relative_error": stats.relative_error}
        state.close()
    return row


def _time_median(
    device: torch.device,
    function: Callable[[], object],
    prepare: Callable[[], object] = tuple,
    warmup_count: int = 2,
) -> float:
    """Return the median seconds of `function`. `prepare` runs untimed before each call."""

    def time_call() -> float:
        prepare()
        _synchronize_device(device)
        started = time.perf_counter()
        function()
        _synchronize_device(device)
        return time.perf_counter() - started

    for _ in range(warmup_count):
        time_call()
    seconds = [time_call() for _ in range(_MIN_REPEATS)]
    while len(seconds) < _MAX_REPEATS and sum(seconds) < _TIMING_SECONDS:
        seconds.append(time_call())
    return median(seconds)


def _synchronize_device(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()
