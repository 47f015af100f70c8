"""The DDP communication hook, and the state that it keeps."""

# No `from __future__ import annotations`: DDP compares the hook's annotations with real types.
import logging
import sys
import threading
import weakref
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import nn

from ..compat import ddp as compat_ddp
from ..compat.profiler import record_range
from ..config import Config
from ..errors import ConfigError, ExchangeError
from ..exchange.operations import AllReduce
from ..exchange.plan import TensorSpec
from ..exchange.reducer import create_reducer
from ..methods.every_step.reducer import GradientReducer
from ..methods.every_step.state import EveryStepState
from ..network import connect, control
from ..network.transport import Transport
from ..parameters import list_frozen_specs
from . import futures, wrapper

logger = logging.getLogger("vcllm_comm")


class HookState(EveryStepState):
    """The state for `hook`: one rank's error feedback, rate control and statistics.

    The constructor communicates, so all ranks must call it together.

    Args:
        model: A DistributedDataParallel or `replicate()` model, compiled or not.
        config: The compression settings, equal on every rank. By default, `Config()`.
        grad_scaler: Needed only if the script scales its loss without calling `scaler.scale`.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Config | None = None,
        *,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        wrapped = wrapper.require_ddp(model)
        transport = connect.create_transport(wrapped.ddp.process_group, wrapped.ddp.device)
        build = partial(_build_reducer, wrapped, config, transport)
        reducer = create_reducer(transport, build, overlap=True)
        parameters = wrapper.get_planned_parameters(wrapped)
        super().__init__({"": reducer}, parameters.values(), wrapper.create_replica(wrapped))
        self.attach_optimizers((), (), grad_scaler)
        self._operation = AllReduce(reducer.specs)
        self._names: dict[torch.Tensor, str] = {p: name for name, p in parameters.items()}
        self._unplanned_parameters = set(wrapped.module.parameters()) - set(self._names)
        # DDP holds this state from C++, where a cycle would never be collected.
        self._model_ref = weakref.ref(wrapped.ddp)
        self._gradient_scale = 1.0
        self._loss_scale: float | None = None
        self._step_done: torch.futures.Future[BaseException | None] = torch.futures.Future()
        self._has_failed = self._is_wrapped = self._has_run_watchdog = False
        self._watchdog: threading.Timer | None = None
        wrapper.close_previous_state(wrapped.module)
        self.bind_modules(wrapped.ddp)
        if transport.world_size == 1:
            logger.warning(
                "With one rank nothing is sent. Gradients are still compressed, for testing."
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as a placeholder: DDP lists its hooks' states, so copying a model copies this."""
        return CopiedHookState, ()

    def _reduce_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if bucket.index() == 0:
            self._begin_step()
        elif self._step_done.done():
            raise ExchangeError(futures.EARLY_WAIT_MESSAGE)
        buffer = bucket.buffer()
        if self._gradient_scale != 1:
            buffer *= self._gradient_scale
        self._submit_bucket(bucket, buffer)
        if bucket.is_last():
            self._finish_step()

        def get_mean(done: torch.futures.Future[BaseException | None]) -> torch.Tensor:
            # Raising here gives DDP the real error, rather than a failed cast.
            if (error := done.value()) is not None:
                raise _copy_error(error)
            return buffer

        # Buckets complete together: none may be used before the ranks agree on the status.
        future = self._step_done.then(get_mean)
        if bucket.is_last() or not self._is_wrapped:
            return future
        if not self._has_run_watchdog:
            self._watchdog = futures.start_watchdog(sys._getframe(2), self._fail_on_early_wait)
        return futures.GuardedFuture(future, lambda: buffer if self._has_failed else None)

    @compat_ddp.disable_dynamo
    def _submit_bucket(self, bucket: dist.GradBucket, buffer: torch.Tensor) -> None:
        reducer = self._reducer
        parameters = bucket.parameters()
        if not all(p in self._names or p in self._unplanned_parameters for p in parameters):
            raise ConfigError(
                "This HookState was made for another model. Make one for each DDP model."
            )
        if all(p in self._unplanned_parameters for p in parameters):
            reducer.submit(self._operation, {})
            reducer.submit_uncompressed(buffer)
            return
        gradients = dict(zip(parameters, bucket.gradients(), strict=True))
        unplanned_gradients = [
            gradients.pop(p) for p in parameters if p in self._unplanned_parameters
        ]
        reducer.submit(self._operation, {self._names[p]: g for p, g in gradients.items()}, buffer)
        # While `adaptive` pauses compression, `submit` has already sent the whole bucket.
        if not reducer.steps.is_compression_paused:
            for gradient in unplanned_gradients:
                reducer.submit_uncompressed(gradient)

    def _fail_on_early_wait(self) -> None:
        self._fail_step(ExchangeError(futures.EARLY_WAIT_MESSAGE))

    def _fail_step(self, error: BaseException) -> None:
        self._has_failed = True
        self._step_done.set_result(_copy_error(error))

    def _switch_process_group(self, group: dist.ProcessGroup) -> None:
        """Move to the group set by DDP's `_update_process_group`. Every rank must call this."""
        device, timer = self.transport.device, self.transport.timer
        self._reducer.reconnect(connect.create_transport(group, device, timer=timer), overlap=True)
        self.transport = self._reducer.transport
        self._has_started = False
        self._reducer.codec_choice.retain_sessions()

    @compat_ddp.disable_dynamo
    def _begin_step(self) -> None:
        self.require_open()
        reducer = self._reducer
        model = self._model_ref()
        if reducer.steps.is_open:
            raise ExchangeError(
                "A step began before the last one ended, as when an exception in backward is "
                "caught. The ranks may be out of sync: restart from a checkpoint."
            )
        if model is not None and model.process_group is not self.transport.job_group:
            self._switch_process_group(model.process_group)
        self.prepare_step()
        self._is_wrapped = model is not None and not compat_ddp.is_hook_registered(model, hook)
        # One multi-bucket step under the watchdog is enough to detect a wrapping hook that waits.
        self._has_run_watchdog = self._has_run_watchdog or bool(self._watchdog)
        self._watchdog = None
        self._gradient_scale = 1.0
        if model is not None and compat_ddp.should_average_over_active_ranks(model):
            flags = control.all_gather_int(reducer.transport, int(compat_ddp.is_in_backward()))
            self._gradient_scale = len(flags) / sum(flags)
        # A rank that has run out of inputs under `join` has no backward pass, and keeps its scale.
        if compat_ddp.is_in_backward():
            self._loss_scale = self._track_loss_scale()
        reducer.steps.begin(self._loss_scale)
        self._step_done = torch.futures.Future()
        self._has_failed = False

    @compat_ddp.disable_dynamo
    def _finish_step(self) -> None:
        """Wait for the exchange in Python, so that Ctrl-C can interrupt it."""
        try:
            status_future = self._reducer.flush()
            error = status_future.exception()
        except BaseException:
            self._reducer.transport.channel.abort_connections()
            raise
        self._reducer.steps.end(
            applied=error is None and not status_future.result().overflowed,
            may_be_skipped=self._loss_scale is not None,
        )
        if error is None:
            self._step_done.set_result(None)
        else:
            # Fail through the future, so that DDP ends its step and can run another.
            self._fail_step(error)


def _build_reducer(
    wrapped: wrapper.WrappedModel, config: Config | None, transport: Transport, _settings: object
) -> GradientReducer:
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise TypeError(f"config must be a vcllm_comm.Config, not {type(config).__name__}.")
    wrapper.check_options(wrapped, config)
    parameters = wrapper.get_planned_parameters(wrapped)
    # Backward produces gradients in roughly the reverse order of definition.
    specs = [TensorSpec.from_tensor(n, p) for n, p in reversed(parameters.items())]
    frozen = list_frozen_specs(wrapped.module, specs)
    return GradientReducer(specs, config, transport, frozen_specs=frozen)


def _copy_error(error: BaseException) -> BaseException:
    """Drop the traceback, which would hold the state in a cycle through C++, never collected."""
    return ExchangeError(*error.args) if isinstance(error, ExchangeError) else error


class CopiedHookState:
    """Replaces a HookState in a copied or pickled model, which has no hook and is uncompressed."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A copied or unpickled HookState has no {name}: it is tied to no model or ranks. "
            "Register the model's copy, and pass the first state's state_dict() to the new one."
        )


def hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a DDP bucket in compressed form. Pass it to `model.register_comm_hook(state, hook)`.

    Args:
        state: The `HookState` that was created for this model.
        bucket: The bucket of gradients, which DDP supplies.
    """
    with record_range("hook"):
        return state._reduce_bucket(bucket)
