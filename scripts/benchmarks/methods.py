"""The methods that the benchmarks compare, by the names that stored results use."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    powerSGD_hook,
)
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from support import releases
from support.workloads import engine
from support.workloads.sharding import shard_workload
from support.workloads.training import Workload, train_workload
from vcllm_comm.codec.engines import select
from vcllm_comm.codec.engines.quant.codec import QuantCodec
from vcllm_comm.compat.ddp import queue_after_backward
from vcllm_comm.methods.local_steps.outer import compute_boost

from . import diloco, one_bit, peers, sparse_peers

UNCOMPRESSED = "exact"
LOCAL_STEPS = 10

# PyTorch's PowerSGD hook rejects a smaller `start_powerSGD_iter`.
_POWER_SGD_START_STEP = 2
_SINGLE_BUCKET_MB = 1024
_SMALL_BUCKET_SIZE = 100_000
_CODEC_LABELS = {"quant": "quant", "h264": "H.264"}


@dataclass(frozen=True)
class Training:
    workload: Workload
    steps: Iterator[float]
    """Takes one step for each item, and yields its loss."""
    finalize: Callable[[], object] = tuple
    """Makes the replicas equal after the last step."""
    gather_weights: Callable[[], AbstractContextManager[Any]] | None = nullcontext
    """Returns a context in which each rank holds all weights. None if there are no replicas."""


@dataclass(frozen=True)
class Method:
    label: str
    start: Callable[..., Training]
    """Takes the workload, the seed, and the method's hyperparameters as keywords."""
    baseline: str = UNCOMPRESSED
    uncounted_steps: int = 0
    """The initial uncompressed steps. Their bytes are negligible in a long run, so are excluded."""
    machine_count: int = 1
    """Above 1, the ranks form this many machines, and only bytes between machines are counted."""


def _start_ddp(
    workload: Workload,
    seed: int,
    hook: Callable[..., torch.futures.Future[torch.Tensor]] | None = None,
    state: object = None,
    bucket_mb: int | None = None,
) -> Training:
    model = DistributedDataParallel(workload.model, bucket_cap_mb=bucket_mb)
    if hook:
        model.register_comm_hook(state, hook)
    return Training(workload, train_workload(workload, model, seed))


def _start_power_sgd(workload: Workload, seed: int, rank: int) -> Training:
    state = powerSGD_hook.PowerSGDState(
        None,
        matrix_approximation_rank=rank,
        start_powerSGD_iter=_POWER_SGD_START_STEP,
        orthogonalization_epsilon=1e-8,
    )
    # PyTorch's hook hangs on gloo with several buckets.
    return _start_ddp(workload, seed, powerSGD_hook.powerSGD_hook, state, _SINGLE_BUCKET_MB)


def _start_peer(
    workload: Workload,
    seed: int,
    create_compressor: Callable[[], peers.Compressor],
    error_feedback: bool = False,
) -> Training:
    state = peers.PeerHook(workload.model, create_compressor(), error_feedback)
    return _start_ddp(workload, seed, peers.PeerHook.reduce_bucket, state, _SINGLE_BUCKET_MB)


def _start_vcllm(workload: Workload, seed: int, **options: Any) -> Training:
    model = DistributedDataParallel(workload.model)
    if "local_steps" not in options:
        vcllm_comm.register(model, **options)
        return Training(workload, train_workload(workload, model, seed))
    state = vcllm_comm.register(model, optimizer=workload.optimizer, **options)
    return Training(workload, train_workload(workload, model, seed), state.synchronize)


def _start_without_prediction(workload: Workload, seed: int) -> Training:
    """The patches stay in effect until the process exits."""
    mock.patch.object(QuantCodec, "max_rank", 0).start()
    # The engine's set-up check would report the lower quality as a failure.
    mock.patch.object(select, "check_round_trip").start()
    return _start_vcllm(workload, seed, bits=1, codec="quant")


def _start_control(workload: Workload, seed: int) -> Training:
    """Run uncompressed DDP with vcllm-comm's outer step, to isolate that step's effect."""

    def average_gradients() -> None:
        gradients = [p.grad for p in workload.model.parameters() if p.grad is not None]
        sums = torch.cat([gradient.view(-1) for gradient in gradients])
        dist.all_reduce(sums)
        peers.copy_from_vector(gradients, sums / dist.get_world_size())

    first_parameter = next(workload.model.parameters())
    first_parameter.register_hook(lambda _: queue_after_backward(average_gradients))
    # All machines have the same pseudo-gradient, so use the `outer_boost` of a single machine.
    boost = compute_boost(vcllm_comm.Config(local_steps=LOCAL_STEPS), 1)
    options = {"local_steps": LOCAL_STEPS, "bits": 8, "codec": "quant", "outer_boost": boost}
    return _start_vcllm(workload, seed, **options)


def _start_diloco(
    workload: Workload, seed: int, local_steps: int = LOCAL_STEPS, **options: Any
) -> Training:
    diloco.attach_diloco(workload, local_steps, **options)
    return Training(workload, train_workload(workload, workload.model, seed))


def _start_sparseloco(workload: Workload, seed: int, **options: Any) -> Training:
    sparse_peers.SparseLoCo(workload.optimizer, LOCAL_STEPS, **options)
    return Training(workload, train_workload(workload, workload.model, seed))


def _start_demo(workload: Workload, seed: int, top_k: int, beta: float) -> Training:
    lr = workload.optimizer.param_groups[0]["lr"]
    optimizer = sparse_peers.DeMo(workload.model.parameters(), lr, top_k, beta)
    return Training(
        workload, train_workload(replace(workload, optimizer=optimizer), workload.model, seed)
    )


def _start_deepspeed(
    workload: Workload, seed: int, config: dict[str, Any], release: str | None = None
) -> Training:
    deepspeed = releases.load_release(release)
    if release == releases.OLD_VERSION:
        one_bit.patch_for_cpu()
    config = {
        "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's data loader reads it.
        "gradient_clipping": workload.clip_norm or 0,
        "zero_allow_untested_optimizer": True,
    } | config
    initialize = vcllm_comm.deepspeed.initialize if "vcllm" in config else deepspeed.initialize
    model = engine.build_engine(workload, config, initialize)
    steps = engine.train_engine(workload, model, seed)
    return Training(workload, steps, gather_weights=partial(engine.gather_parameters, model))


def _start_fsdp(workload: Workload, seed: int, replica_count: int, **options: Any) -> Training:
    workload = shard_workload(workload, replica_count)
    if options:
        vcllm_comm.fsdp.register(workload.model, **options)
    return Training(workload, train_workload(workload, workload.model, seed), gather_weights=None)


def _format_label(name: str, options: dict[str, Any]) -> str:
    return ", ".join([name, *(f"{key}={value}" for key, value in options.items())])


def _define_vcllm(codec: str, **options: Any) -> Method:
    """Only `adaptive` uses the codec `auto`, whose choice depends on the machine's timings."""
    label = _format_label(_CODEC_LABELS.get(codec, codec), options)
    return Method(label, partial(_start_vcllm, codec=codec, **options))


def _define_deepspeed(name: str, baseline: str, config: dict[str, Any], **options: Any) -> Method:
    """`options` is the `vcllm` block. Without any, the method is unmodified DeepSpeed."""
    if options:
        config = config | {"vcllm": options}
    return Method(_format_label(name, options), partial(_start_deepspeed, config=config), baseline)


def _define_zero(stage: int, bucket_size: int = 10**7, **options: Any) -> Method:
    # Persistent parameters would remove most of ZeRO-3's all-gathers on so small a model.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"zero_optimization": zero | {"reduce_bucket_size": bucket_size}}
    if bucket_size == _SMALL_BUCKET_SIZE:
        return _define_deepspeed(f"ZeRO-{stage}, small buckets", "buckets", config, **options)
    return _define_deepspeed(f"ZeRO-{stage}", f"zero{stage}", config, **options)


def _define_muon(**options: Any) -> Method:
    parameters = {"muon_lr": 0.01, "adam_lr": 0.004, "lr": 0.004, "torch_adam": True}
    config = {
        "zero_optimization": {"stage": 2, "reduce_scatter": False},
        "gradient_clipping": 0,  # DeepSpeed would clip Muon's update, and not the gradient.
        "optimizer": {"type": "Muon", "params": parameters},
    }
    return _define_deepspeed("ZeRO-2, Muon", "muon", config, **options)


def _create_adam_config(optimizer_type: str, **parameters: Any) -> dict[str, Any]:
    """`betas` and `weight_decay` are those of the `small` workload's AdamW."""
    parameters |= {"betas": [0.9, 0.95], "weight_decay": 0.01}
    return {"optimizer": {"type": optimizer_type, "params": parameters}}


def _define_one_bit_adam(**parameters: Any) -> Method:
    config = _create_adam_config("OneBitAdam", comm_backend_name="compressed", **parameters)
    start = partial(_start_deepspeed, config=config, release=releases.OLD_VERSION)
    return Method(_format_label("1-bit Adam", parameters), start)


def _define_fsdp(replica_count: int = 1, **options: Any) -> Method:
    name, baseline = ("HSDP", "hsdp") if replica_count > 1 else ("FSDP2", "fsdp")
    start = partial(_start_fsdp, replica_count=replica_count, **options)
    return Method(_format_label(name, options), start, baseline, machine_count=replica_count)


HOOK_METHODS = {
    UNCOMPRESSED: Method("Uncompressed", _start_ddp),
    "noop": Method("No-op hook", partial(_start_ddp, hook=debugging_hooks.noop_hook)),
    "fp16": Method("fp16 hook", partial(_start_ddp, hook=default_hooks.fp16_compress_hook)),
    **{f"quant-{bits}": _define_vcllm("quant", bits=bits) for bits in (2, 1, 0.75, 0.5)},
    "vcllm-2": _define_vcllm("h264", bits=2),
    "adaptive": _define_vcllm("auto", bits=2, adaptive=True),
    "state-int4": _define_vcllm("quant", bits=2, state_dtype="int4"),
    "no-feedback": _define_vcllm("quant", bits=1, error_feedback=False),
    "no-prediction": Method("quant, bits=1, no prediction", _start_without_prediction),
    **{
        f"powersgd-{rank}": Method(
            f"PowerSGD, rank {rank}",
            partial(_start_power_sgd, rank=rank),
            uncounted_steps=_POWER_SGD_START_STEP,
        )
        for rank in (3, 4, 6, 16)
    },
    "sign": Method(
        "Sign with error feedback",
        partial(_start_peer, create_compressor=peers.SignCompressor, error_feedback=True),
    ),
    "int4": Method(
        "4-bit groups of 128", partial(_start_peer, create_compressor=peers.Int4Compressor)
    ),
    "paper": Method(
        "The VcLLM paper's recipe", partial(_start_peer, create_compressor=peers.PaperCompressor)
    ),
}
FRAMEWORK_METHODS = {
    "zero2": _define_zero(2),
    "zero2-3": _define_zero(2, codec="h264", bits=3),
    "zero2-3-weights": _define_zero(2, codec="h264", bits=3, weight_bits=3),
    "zero3": _define_zero(3),
    "zero3-2-weights": _define_zero(3, codec="quant", bits=2, weight_bits=6),
    "buckets": _define_zero(2, _SMALL_BUCKET_SIZE),
    "buckets-2": _define_zero(2, _SMALL_BUCKET_SIZE, codec="quant", bits=2),
    "muon": _define_muon(),
    **{f"muon-{bits}": _define_muon(codec="quant", bits=bits) for bits in (2, 4, 5)},
    "fsdp": _define_fsdp(),
    "fsdp-2": _define_fsdp(codec="quant", bits=2),
    "fsdp-2-weights": _define_fsdp(codec="quant", bits=2, weight_bits=6),
    "hsdp": _define_fsdp(2),
    "hsdp-2": _define_fsdp(2, codec="quant", bits=2),
    "vcllmadam-2-lr0.004": _define_deepspeed(
        "VcllmAdam, lr=0.004",
        UNCOMPRESSED,
        _create_adam_config("VcllmAdam", lr=0.004),
        codec="h264",
        bits=2,
    ),
    # DeepSpeed advises a warm-up of 75 steps. One of 15 comes nearer to VcllmAdam's bytes.
    "onebit-1e-05-lr0.002": _define_one_bit_adam(lr=0.002, eps=1e-5, freeze_step=75),
    "onebit-1e-05-lr0.004": _define_one_bit_adam(lr=0.004, eps=1e-5, freeze_step=75),
    "onebit-early-0.001-lr0.004": _define_one_bit_adam(lr=0.004, eps=1e-3, freeze_step=15),
}
"""Methods under DeepSpeed or FSDP2. Their settings suit only the `small` workload."""
LOW_TRAFFIC_METHODS = {
    **{
        f"local-{bits}": _define_vcllm("quant", bits=bits, local_steps=LOCAL_STEPS)
        for bits in (2, 0.5, 0.2)
    },
    "control": Method("DDP with the same outer step", _start_control),
    "diloco": Method("DiLoCo", partial(_start_diloco, dtype=torch.float32)),
    "diloco-fp16": Method("DiLoCo, fp16", partial(_start_diloco, dtype=torch.half)),
    "isoloco": Method("IsoLoCo, fp16", partial(_start_diloco, dtype=torch.half, is_isotropic=True)),
    "sparseloco": Method("SparseLoCo, 8% density", partial(_start_sparseloco, top_k=336)),
    "sparseloco-3": Method("SparseLoCo, 3% density", partial(_start_sparseloco, top_k=128)),
    "sparseloco-1": Method("SparseLoCo, 1.2% density", partial(_start_sparseloco, top_k=48)),
    **{f"demo-{k}": Method(f"DeMo, k={k}", partial(_start_demo, top_k=k)) for k in (8, 32)},
}
METHODS = HOOK_METHODS | FRAMEWORK_METHODS | LOW_TRAFFIC_METHODS
