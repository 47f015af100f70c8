"""The adapter for DDP: a communication hook, or DDP's built-in all-reduce inside each machine."""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from ..compat import ddp as compat_ddp
from ..config import Config
from ..errors import ConfigError, ExchangeError
from ..methods.local_steps.step_counter import StepCounter
from ..methods.replica import Replica
from ..network import connect
from ..network.machine_group import MachineGroup
from ..network.transport import Transport
from ..parameters import check_model
from . import sync_batch_norm, wrapper
from .hook import HookState, hook


class DdpAdapter:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._wrapped = model, wrapper.require_ddp(model)
        self.handle = self._wrapped.ddp

    @property
    def has_custom_reduction(self) -> bool:
        return compat_ddp.has_hook(self.handle)

    def create_transport(self) -> Transport:
        return connect.create_transport(self.handle.process_group, self.handle.device)

    def compress_gradients(self, config: Config, transport: Transport) -> HookState:
        state = HookState(self._model, config)
        self.handle.register_comm_hook(state, hook)
        return state

    def create_replica(self, config: Config) -> Replica:
        ddp = self.handle
        check_model(self._wrapped.module, config)
        wrapper.require_one_device(compat_ddp.get_bucketed_parameters(ddp))
        if self.has_custom_reduction:
            raise ConfigError(
                "This model has a communication hook or local_steps already. Under local_steps no "
                "gradient leaves its machine, so remove any other hook and call register once."
            )
        if compat_ddp.has_delayed_parameters(ddp):
            raise ConfigError(
                "local_steps would not sync delayed parameters, so remove "
                "delay_all_reduce_named_params."
            )
        if compat_ddp.has_python_reducer(ddp):
            raise ConfigError(
                "local_steps needs DDP's own reducer. Set torch._dynamo.config.optimize_ddp to "
                '"ddp_optimizer".'
            )
        return wrapper.create_replica(self._wrapped)

    def reduce_within_machine(
        self, machine: MachineGroup, step_counter: StepCounter
    ) -> Callable[[], None]:
        ddp, module = self._wrapped
        wrapper.close_previous_state(module)
        job_group = ddp.process_group
        parameters = compat_ddp.get_bucketed_parameters(ddp)
        compat_ddp.set_reduction_group(
            ddp, machine.group, join_hook=partial(_LocalStepsJoinHook, step_counter)
        )
        # Parameters hold their hooks from C++, where a cycle would never be collected.
        model_ref = weakref.ref(ddp)
        on_gradient = partial(_on_gradient, weakref.ref(step_counter), model_ref)
        finalizers = []
        for parameter in parameters:
            was_trainable = parameter.requires_grad
            handle = parameter.requires_grad_().register_hook(on_gradient)
            parameter.requires_grad_(was_trainable)
            finalizers.append(weakref.finalize(step_counter, handle.remove))
        restore_norm_layers = sync_batch_norm.restrict_to_group(module, machine.group, job_group)

        def remove_hooks() -> None:
            restore_norm_layers()
            for finalizer in finalizers:
                finalizer()
            if (ddp := model_ref()) is not None:
                compat_ddp.restore_reduction_group(ddp, job_group, step_counter.prepare_step)

        return remove_hooks


def _on_gradient(
    step_counter_ref: Callable[[], StepCounter | None],
    model_ref: Callable[[], DistributedDataParallel | None],
    _: torch.Tensor,
) -> None:
    """Record that a backward pass has begun. Runs before the gradient is added to `.grad`."""
    step_counter, model = step_counter_ref(), model_ref()
    if step_counter and model and not step_counter.is_paused and not step_counter.is_in_backward:
        step_counter.record_backward_start()
        is_reduced = model.require_forward_param_sync
        compat_ddp.queue_after_backward(partial(step_counter.record_backward_end, is_reduced))


class _LocalStepsJoinHook(JoinHook):
    """The hook for DDP's `join`, which a machine exits as soon as all of its ranks have joined."""

    def __init__(self, step_counter: StepCounter, **_: object) -> None:
        self._step_counter = step_counter

    def main_hook(self) -> None:
        raise ExchangeError(
            "This rank ran out of inputs before others on its machine. Under local_steps, machines "
            "may take different numbers of steps, but give a machine's ranks the same number."
        )

    def post_hook(self, is_last_joiner: bool) -> None:
        self._step_counter.finish_training()
