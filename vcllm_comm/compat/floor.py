"""The only branches for an older release than the required one.

The GPU tests also run from a checkout on PyTorch 2.11, which scripts/test_floor.sh covers.
"""

import torch

_IS_FLOOR = torch.__version__ < "2.15"

GET_BACKEND = "_get_backend" if _IS_FLOOR else "get_backend"
ALL_GATHER = "_allgather_base" if _IS_FLOOR else "all_gather_single"
REDUCE_SCATTER = "_reduce_scatter_base" if _IS_FLOOR else "reduce_scatter_single"


def get_binding_arguments(device: torch.device) -> tuple[torch.device, ...]:
    """Return the NCCL constructor's last arguments. PyTorch 2.11 binds at the first collective."""
    return () if _IS_FLOOR else (device,)
