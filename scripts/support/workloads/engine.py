"""The DeepSpeed loop that trains a workload."""

import gc
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .training import Workload


@cache
def import_deepspeed() -> Any:
    try:
        import deepspeed
    except ImportError as error:
        raise SystemExit("This needs DeepSpeed: pip install '.[deepspeed]'") from error
    # On a CPU, DeepSpeed would spend a minute compiling this op, which only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed collects garbage at each set-up, and need not traverse the imported modules.
    gc.freeze()
    return deepspeed


def read_settings(path: Path) -> dict[str, Any]:
    import hjson  # The parser that DeepSpeed uses.

    try:
        return hjson.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error


def build_engine(
    workload: Workload, settings: dict[str, Any], initialize: Callable[..., Any]
) -> Any:
    """The optimizer is the workload's, unless `settings` names one."""
    return initialize(
        model=workload.model,
        optimizer=None if "optimizer" in settings else workload.optimizer,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
            optimizer, workload.compute_learning_rate_factor
        ),
        config=settings,
    )[0]


def train_engine(workload: Workload, engine: Any, seed: int) -> Iterator[float]:
    """Yield this rank's loss after each step, on the batches that the DDP loop would draw."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    engine.train()
    for _ in range(workload.steps):
        for _ in range(engine.gradient_accumulation_steps()):
            loss = engine(*(part.to(engine.device) for part in workload.draw_batch(generator)))
            engine.backward(loss)
            engine.step()
        yield loss.item()


def gather_parameters(engine: Any) -> Any:
    """Return a context manager that gathers the full parameters, as ZeRO-3 needs."""
    return import_deepspeed().zero.GatheredParameters(list(engine.module.parameters()))
