"""A compressed backend with the interface of DeepSpeed 0.19.6's. It does not import DeepSpeed."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..codec.tensor import check_tensor
from ..config import Config
from ..errors import ConfigError
from ..exchange.operations import AllReduce
from ..exchange.plan import TensorSpec
from ..exchange.reducer import create_reducer
from ..methods.every_step.reducer import GradientReducer
from ..network import connect
from ..network.validation import validate_on_all_ranks


class CompressedBackend:
    """Averages buffers over the data-parallel ranks, as DeepSpeed's 1-bit backends do.

    Args:
        mpu: DeepSpeed's model-parallel unit, whose data-parallel group is used. Without one, the
            default process group is used.
        config: A `Config`, or a dict of its fields. By default, `Config()`. It may not set
            `start_step`, `exclude`, `weight_bits`, `adaptive` or `local_steps`.
    """

    def __init__(self, mpu: Any = None, config: Config | Mapping[str, Any] | None = None) -> None:
        self.config = config if isinstance(config, Config) else Config.from_dict(config or {})
        for name in ("start_step", "exclude", "weight_bits", "adaptive"):
            if getattr(self.config, name):
                raise ConfigError(f"A backend sees only unnamed buffers. Remove {name}.")
        if self.config.local_steps > 1:
            raise ConfigError('A backend sends in every step. Put local_steps in a "vcllm" block.')
        self.world_group = dist.group.WORLD if mpu is None else mpu.get_data_parallel_group()
        self.size = dist.get_world_size(self.world_group)
        self.rank = dist.get_rank(self.world_group)
        self._reducer: GradientReducer | None = None

    def compressed_allreduce(
        self,
        buffer: torch.Tensor,
        worker_error: torch.Tensor,
        server_error: torch.Tensor,
        local_rank: int,
    ) -> torch.Tensor:
        """Replace `buffer` with its mean over ranks, bit-identical on all of them, and return it.

        Args:
            buffer: A dense float32, bfloat16 or float16 tensor, with the same shape and dtype on
                every rank.
            worker_error: The error-feedback residual, updated in place. It must be flat, on
                `buffer`'s device, at least as long as `buffer`, and zero at the first call.
            server_error: Unused, since `worker_error` holds the residual of both phases.
            local_rank: Unused. DeepSpeed's optimizers pass it.
        """
        device = getattr(buffer, "device", torch.device("cpu"))

        def check_buffers(shared_settings: dict[str, Any]) -> None:
            _check_buffers(buffer, worker_error)
            shared_settings.update(shape=buffer.shape, dtype=str(buffer.dtype))

        def build(shared_settings: dict[str, Any]) -> GradientReducer:
            check_buffers(shared_settings)
            config = self.config.to_blocking_config()
            return GradientReducer([], config, transport, dtypes=[buffer.dtype])

        if self._reducer is None:
            transport = connect.create_transport(self.world_group, device)
            self._reducer = create_reducer(transport, build)
        else:
            with validate_on_all_ranks(self._reducer.transport) as shared_settings:
                check_buffers(shared_settings)
        reducer = self._reducer

        # Buffers of one shape share their rate-control state.
        spec = TensorSpec.from_tensor(f"buffer{list(buffer.shape)}", buffer)
        if reducer.residuals:
            residual = worker_error.detach()[: spec.size].view(spec.shape)
            reducer.residuals.use_external_buffer(spec.name, residual, should_copy=False)
        if self.size > 1:
            tensors = {spec.name: buffer.detach().contiguous()}
            reducer.exchange_and_check(AllReduce.from_tensors(tensors), tensors)
            reducer.steps.end(applied=True)
            buffer.detach().copy_(tensors[spec.name])
        return buffer


def _check_buffers(buffer: torch.Tensor, worker_error: torch.Tensor) -> None:
    check_tensor(buffer, "buffer")
    check_tensor(worker_error, "worker_error")
    is_flat = worker_error.dim() == 1 and worker_error.is_contiguous()
    if not is_flat or len(worker_error) < buffer.numel() or worker_error.device != buffer.device:
        raise ValueError(
            f"worker_error must be flat, on {buffer.device}, and hold {buffer.numel()} values or "
            f"more. It has shape {list(worker_error.shape)} on {worker_error.device}."
        )
