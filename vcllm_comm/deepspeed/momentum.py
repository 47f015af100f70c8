"""Gives an engine an optimizer that exchanges compressed momentum in place of gradients."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.linalg import vector_norm

from ..config import Config
from ..exchange.operations import AllReduce
from ..exchange.reducer import create_reducer
from ..methods.every_step.reducer import GradientReducer
from ..network import connect, control
from ..parameters import check_model, list_frozen_specs, require_dense
from . import gradient_patches, internals
from .adam import VcllmAdam
from .backend import CompressedBackend
from .plugin import Plugin, create_specs, get_parameter_names, key_by_name
from .settings import ADAM_OPTIONS, VCLLM_ADAM, Request


class EngineBackend(CompressedBackend):
    """A backend that knows which parameters an optimizer's flat buffers hold.

    That lets it compress them as matrices, apply `exclude`, and save their residuals by name.
    """

    def __init__(self, engine: internals.Engine, config: Config) -> None:
        super().__init__(config=replace(config, start_step=0, exclude=(), adaptive=False))
        self.names = {p: name for p, name in get_parameter_names(engine).items() if p.requires_grad}
        transport = connect.create_transport(self.world_group, engine.device)

        def build(_settings: object) -> GradientReducer:
            check_model(engine.module, config)
            require_dense(engine.module, "a momentum exchange")
            specs = create_specs(self.names)
            frozen = list_frozen_specs(engine.module, specs)
            return GradientReducer(
                specs, config, transport, frozen_specs=frozen, dtypes=[torch.float32]
            )

        self.reducer = create_reducer(transport, build)

    def bind_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Record the optimizer's parameters. Call it before DeepSpeed swaps in fp32 copies."""
        self._optimizer = optimizer
        # The engine drops empty groups.
        groups = filter(None, (group["params"] for group in optimizer.param_groups))
        self._groups = [[p for p in group if p in self.names] for group in groups]

    def compressed_allreduce(
        self,
        buffer: torch.Tensor,
        worker_error: torch.Tensor,
        server_error: torch.Tensor,
        local_rank: int,
    ) -> torch.Tensor:
        parameters = self._find_covered_parameters(worker_error)
        mean = buffer.detach().contiguous()
        if residuals := self.reducer.residuals:
            # The optimizer may zero `worker_error`, or replace it when a checkpoint is loaded.
            for name, residual in self._split_buffer(worker_error, parameters).items():
                if name in residuals:
                    residuals.use_external_buffer(name, residual, should_copy=True)
        tensors = self._split_buffer(mean, parameters)
        self.reducer.exchange_and_check(AllReduce.from_tensors(tensors), tensors)
        buffer.detach().copy_(mean)
        return buffer

    def _find_covered_parameters(self, worker_error: torch.Tensor) -> list[nn.Parameter]:
        """Return the parameters that `worker_error` covers.

        That is one parameter, a flattened group in mixed precision, or all if the optimizer fuses
        them.
        """
        state = self._optimizer.state
        groups = self._groups
        for parameters, group in zip(groups, self._optimizer.param_groups, strict=True):
            for index, optimizer_parameter in enumerate(group["params"]):
                if state.get(optimizer_parameter, {}).get("worker_error") is worker_error:
                    if optimizer_parameter in self.names:
                        return [optimizer_parameter]
                    return parameters if len(group["params"]) == 1 else [parameters[index]]
        return [parameter for parameters in groups for parameter in parameters]

    def _split_buffer(
        self, flat: torch.Tensor, parameters: list[nn.Parameter]
    ) -> dict[str, torch.Tensor]:
        sizes = [parameter.numel() for parameter in parameters]
        parts = flat.view(-1)[: sum(sizes)].split(sizes)
        return {
            self.names[p]: part.view(p.shape) for p, part in zip(parameters, parts, strict=True)
        }


def build_optimizer(engine: internals.Engine, request: Request, parameters: Any) -> Any:
    """Build the optimizer. Every rank's engine calls this, once the model is on its device."""
    assert request.optimizer is not None
    backend = EngineBackend(engine, request.config)
    options = engine.optimizer_params() or {}
    if request.optimizer == VCLLM_ADAM:
        adam_options = {key: value for key, value in options.items() if key in ADAM_OPTIONS}
        optimizer = VcllmAdam(parameters, backend, **adam_options)
    else:
        optimizer = internals.create_one_bit_optimizer(
            request.optimizer, backend, engine, parameters, **options
        )
    backend.bind_optimizer(optimizer)
    return optimizer


def attach_backend(engine: internals.Engine, backend: EngineBackend) -> Plugin:
    reducer = backend.reducer

    def propagate_overflow(gradients: internals.Gradients) -> None:
        """Exchange only an overflow flag, so that all ranks skip a step or none does."""
        local_gradients = list(key_by_name(engine, backend.names, gradients).values())
        norm = vector_norm(
            torch.stack(
                [vector_norm(gradient, dtype=torch.float32) for gradient in local_gradients]
            )
        )
        if any(control.all_gather_int(reducer.transport, int(not norm.isfinite()))):
            max(local_gradients, key=torch.numel).detach().fill_(torch.inf)

    if isinstance(engine.basic_optimizer, VcllmAdam):
        gradient_patches.route_gradients(engine, propagate_overflow, propagate_overflow)
    return Plugin(engine, {"": reducer})
