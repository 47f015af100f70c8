"""Loads DeepSpeed on a rank of `run_ranks`: the installed release, or the last with 1-bit Adam."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from support.workloads.engine import import_deepspeed

OLD_VERSION = "0.19.6"
OLD_DIRECTORY = Path(sys.prefix) / f"deepspeed-{OLD_VERSION}"
INSTALL_HINT = f"run: pip install --no-deps --target {OLD_DIRECTORY} deepspeed=={OLD_VERSION}"


def import_release(release: str | None = None, accelerator: str = "cpu") -> Any:
    if release is not None:
        sys.path.insert(0, str(OLD_DIRECTORY))
    os.environ["DS_ACCELERATOR"] = accelerator
    deepspeed = import_deepspeed()
    if release not in (None, deepspeed.__version__):
        raise RuntimeError(f"This needs DeepSpeed {OLD_VERSION}, so {INSTALL_HINT}")
    return deepspeed


def load_release(release: str | None = None, accelerator: str = "cpu") -> Any:
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    os.environ["LOCAL_RANK"] = rank if accelerator == "cpu" else str(torch.cuda.current_device())
    return import_release(release, accelerator)
