"""The adapter for a model with no wrapper, in a process that is its machine's only rank."""

import weakref
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from ..compat import ddp as compat_ddp
from ..compat.modules import strip_compile_prefix
from ..config import Config
from ..errors import ConfigError
from ..methods.base import SyncMethod
from ..methods.local_steps.step_counter import StepCounter
from ..methods.replica import Replica
from ..network import connect
from ..network.machine_group import MachineGroup
from ..network.transport import Transport
from ..parameters import check_model
from . import wrapper


class UnwrappedAdapter:
    has_custom_reduction = False

    def __init__(self, model: nn.Module) -> None:
        self.handle = model

    def create_transport(self) -> Transport:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if dist.get_world_size() > 1:
            raise ConfigError(
                "This machine has several ranks. Wrap the model in DistributedDataParallel."
            )
        return connect.create_transport(None, next(self.handle.parameters()).device)

    def compress_gradients(self, config: Config, transport: Transport) -> SyncMethod:
        raise ConfigError("Wrap the model in DistributedDataParallel first.")

    def create_replica(self, config: Config) -> Replica:
        check_model(self.handle, config)
        trained = {
            strip_compile_prefix(n): p for n, p in self.handle.named_parameters() if p.requires_grad
        }
        wrapper.require_one_device(trained.values())
        wrapper.close_previous_state(self.handle)
        return Replica(self.handle, trained)

    def reduce_within_machine(
        self, machine: MachineGroup, step_counter: StepCounter
    ) -> Callable[[], None]:
        on_gradient = partial(_on_gradient, weakref.ref(step_counter))
        trained = (p for p in self.handle.parameters() if p.requires_grad)
        finalizers = [
            weakref.finalize(step_counter, p.register_hook(on_gradient).remove) for p in trained
        ]

        def remove_hooks() -> None:
            for finalizer in finalizers:
                finalizer()

        return remove_hooks


def _on_gradient(step_counter_ref: Callable[[], StepCounter | None], _: torch.Tensor) -> None:
    step_counter = step_counter_ref()
    if step_counter and not step_counter.is_paused and not step_counter.is_in_backward:
        step_counter.record_backward_start()
        compat_ddp.queue_after_backward(partial(step_counter.record_backward_end, True))
