"""`all_reduce`: a compressed mean of one tensor, with no state between calls."""

from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from ..codec.encoder import EVEN
from ..codec.tensor import check_tensor
from ..config import Config
from ..network import connect
from .operations import AllReduce
from .plan import TensorSpec
from .reducer import Reducer, create_reducer


def all_reduce(
    tensor: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    bits: float = 4.0,
    *,
    codec: str = "auto",
    backend: str = "auto",
) -> torch.Tensor:
    """Replace `tensor` with its mean over the group, sent in compressed form, and return it.

    Call it on every rank of the group. All get a bit-identical result. There is no error feedback.
    If the call raises, `tensor` is unchanged.

    Args:
        tensor: A dense float32, bfloat16 or float16 tensor, with the same shape and dtype on every
            rank.
        group: The process group to average over. By default, all ranks.
        bits: Bits per value in each transfer, from 0.5 to 8.
        codec: `hevc`, `h264`, `quant`, or `auto`, which selects quant as this call blocks.
        backend: What runs the codec: `nvenc`, `software` or `auto`, as in `Config`.
    """
    device = tensor.device if isinstance(tensor, torch.Tensor) else torch.device("cpu")
    transport = connect.create_transport(group, device)

    def build(shared_settings: dict[str, Any]) -> Reducer:
        check_tensor(tensor, "The tensor")
        config = Config(bits=bits, codec=codec, backend=backend)
        spec = TensorSpec.from_tensor("tensor", tensor)
        shared_settings.update(shape=spec.shape, dtype=str(spec.dtype))
        return Reducer([spec], config.to_blocking_config(), transport, noise=EVEN)

    with closing(create_reducer(transport, build)) as reducer:
        if transport.world_size == 1:
            return tensor
        mean = tensor.detach().clone(memory_format=torch.contiguous_format)
        reducer.submit(AllReduce(reducer.specs), {"tensor": mean})
        if reducer.flush().result().overflowed:
            # One non-finite value makes its whole tile NaN, so resend the tensor uncompressed.
            wait = transport.start_all_reduce(
                mean.copy_(tensor.detach()).div_(transport.world_size)
            )
            wait()
    tensor.detach().copy_(mean)
    return tensor
