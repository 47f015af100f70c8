"""Registers the models that an unmodified script trains, through hooks and patched classes."""

import functools
import importlib
import inspect
import logging
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import wrapt
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..compat import ddp as compat_ddp
from ..compat import fsdp as compat_fsdp
from ..compat.patching import PatchSet
from ..compat.private import get_required_attribute
from ..config import Config
from ..ddp import wrapper
from ..deepspeed import activation
from ..deepspeed.internals import is_engine
from ..methods import discovery, factory
from ..methods.base import SyncMethod
from ..registration import create_adapter, get_state
from ..stats import Stats
from ..trainers import accelerate, data_seed
from ..trainers.callback import BaseCallback
from ..trainers.integration import TrainerIntegration
from .initial_broadcast import InitialBroadcast
from .model_filter import claim_model

if TYPE_CHECKING:
    from accelerate import Accelerator

logger = logging.getLogger("vcllm_comm")


class AutoRegistrar:
    """Gives trainers their callback. Other models are registered at their first training pass."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._claim_model = functools.partial(claim_model, options=self._options)
        Config.from_dict(options)
        factory.prepare_lazy_registration()
        self._seen_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._list_optimizers = discovery.track_new_optimizers()
        self._accelerators: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Accelerator]] = (
            weakref.WeakKeyDictionary()
        )
        self._has_logged_status = False
        self._is_inside_trainer = False
        self._is_rank_zero = os.environ.get("RANK", "0") == "0"
        self._finalizers: list[Callable[[], object]] = []
        self._elastic_states: list[SyncMethod] = []
        self._final_stats: list[Stats] = []
        self._patches = PatchSet()
        self._initial_broadcast = InitialBroadcast()

        compat_ddp.register_global_pre_forward(self._handle_ddp_forward)
        discovery.watch_optimizer_steps(self, AutoRegistrar._warn_if_uncompressed)
        if options.get("coordinator"):
            data_seed.patch_samplers()
            self._patches.surround_method(
                dist, "destroy_process_group", self._wrap_destroy_process_group
            )
            self._module_hook_handle = register_module_forward_pre_hook(self._handle_module_forward)
        # These are slow to import, so they are patched only if the script imports them.
        import_hooks: dict[str, Callable[[Any], object]] = {
            "deepspeed": self._patch_deepspeed,
            "torch.distributed.fsdp": lambda _: compat_fsdp.register_global_pre_forward(
                self._handle_fsdp_forward
            ),
            "accelerate.accelerator": self._patch_accelerate,
            "transformers.trainer": functools.partial(self._patch_trainer, "hf", "train"),
            "lightning.pytorch": functools.partial(self._patch_trainer, "lightning", "fit"),
            "pytorch_lightning": functools.partial(self._patch_trainer, "lightning", "fit"),
        }
        for module_name, hook in import_hooks.items():
            wrapt.register_post_import_hook(hook, module_name)

    def wait_for_machines(self) -> None:
        """With a coordinator, wait until all machines finish, since they may need this one."""
        for state in self._elastic_states:
            if not state.is_closed and dist.is_initialized():
                state.synchronize()

    def log_summary(self, target: str | None) -> None:
        """Log each compressed model's totals on rank 0, or that the script `target` had none."""
        for finalizer in self._finalizers:
            finalizer()
        for stats in self._final_stats:
            logger.warning("vcllm-comm %s.", _format_summary(stats))
        if target and not self._final_stats and self._is_rank_zero:
            cause = f", because {target} built no DeepSpeed engine, DDP model or FSDP2 model"
            logger.warning(
                "vcllm-comm compressed nothing%s.", "" if self._has_logged_status else cause
            )

    @contextmanager
    def _wrap_destroy_process_group(self, group: dist.ProcessGroup | None = None) -> Iterator[None]:
        if group is None:
            self.wait_for_machines()
        yield

    def _handle_ddp_forward(self, model: nn.Module) -> None:
        # Evaluation may run on one rank only, where registering would block on the other ranks.
        if torch.is_grad_enabled() and model not in self._seen_modules:
            self._seen_modules.add(model)
            self._register_and_track(model)

    def _handle_module_forward(self, module: nn.Module, *_: object) -> None:
        """With one process there is no wrapper, so register the first module with an optimizer."""
        if (
            self._has_logged_status
            or self._is_inside_trainer
            or (dist.is_initialized() and dist.get_world_size() > 1)
        ):
            self._module_hook_handle.remove()
        elif torch.is_grad_enabled() and discovery.filter_optimizers(
            module, self._list_optimizers()
        ):
            self._module_hook_handle.remove()
            if not wrapper.find_ddp(module) and not is_engine(module):
                self._register_and_track(module)
                # Join directly: this pass collected its hooks before registration added any.
                for state in self._elastic_states:
                    state.join_run()

    def _handle_fsdp_forward(self, root: nn.Module) -> None:
        if torch.is_grad_enabled() and root not in self._seen_modules:
            model = _find_outermost_running_module(root)
            self._seen_modules.update(model.modules())
            if any(parameter.requires_grad for parameter in model.parameters()):
                self._register_and_track(model)

    def _patch_deepspeed(self, deepspeed: Any) -> None:
        self._initial_broadcast.patch_deepspeed(deepspeed)
        activation_state = activation.install_activation()
        activation_state.overrides = dict(self._options)
        activation_state.is_requested = True
        activation_state.observers.append(lambda engine: self._track_state(engine, engine.vcllm))

    def _patch_trainer(self, integration_name: str, method_name: str, module: Any) -> None:
        original_method = get_required_attribute(module.Trainer, method_name)

        @functools.wraps(original_method)
        def run_with_callback(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            callbacks = getattr(trainer, "callback_handler", trainer).callbacks
            if not any(isinstance(callback, BaseCallback) for callback in callbacks):
                callback_class = importlib.import_module(
                    f"vcllm_comm.{integration_name}"
                ).CompressionCallback
                callbacks.append(callback_class.create_filtered(self._options, self._claim_model))
            was_inside_trainer, self._is_inside_trainer = self._is_inside_trainer, True
            try:
                return original_method(trainer, *args, **kwargs)
            finally:
                self._is_inside_trainer = was_inside_trainer

        # A plain function keeps the bound method picklable, as the target of a spawned process.
        self._patches.set_attribute(module.Trainer, method_name, run_with_callback)

    def _patch_accelerate(self, module: Any) -> None:
        def prepare(
            original_prepare: Callable[..., Any],
            accelerator: "Accelerator",
            /,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            result = original_prepare(accelerator, *args, **kwargs)
            for model in result if isinstance(result, tuple) else [result]:
                if self._is_inside_trainer or not isinstance(model, nn.Module):
                    continue
                if is_engine(model):
                    accelerate.attach_model(accelerator, model, self._options, self._claim_model)
                elif (
                    wrapper.find_ddp(model)
                    or compat_fsdp.is_sharded(model)
                    or self._options.get("coordinator")
                ):
                    handle = create_adapter(model, self._options).handle
                    self._accelerators[handle] = weakref.ref(accelerator)
                    vars(accelerator).setdefault("_vcllm_models", []).append(model)
            return result

        def load_state(
            original_load_state: Callable[..., Any],
            accelerator: "Accelerator",
            /,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            """A script resumes before its first forward pass, so its models are registered now."""
            was_extended = "_vcllm" in vars(accelerator)
            models = vars(accelerator).pop("_vcllm_models", ())
            for model in models:
                if any(parameter.requires_grad for parameter in model.parameters()):
                    self._register_model(model)
            if not was_extended and "_vcllm" in vars(accelerator):
                return accelerator.load_state(*args, **kwargs)
            return original_load_state(accelerator, *args, **kwargs)

        self._patches.wrap_method(module.Accelerator, "prepare", prepare)
        self._patches.wrap_method(module.Accelerator, "load_state", load_state)

    def _register_and_track(self, model: nn.Module) -> None:
        self._register_model(model)
        self._track_state(model, get_state(model, self._options))

    def _register_model(self, model: nn.Module) -> None:
        if not self._claim_model(model):
            return
        accelerator_ref = self._accelerators.get(create_adapter(model, self._options).handle)
        accelerator = accelerator_ref() if accelerator_ref else None
        if accelerator:
            accelerate.attach_model(accelerator, model, self._options)
            return
        # Pass a ZeroRedundancyOptimizer itself, not the inner optimizer that it wraps.
        inner_optimizers = [
            getattr(optimizer, "optim", None) for optimizer in self._list_optimizers()
        ]
        optimizers = [
            optimizer for optimizer in self._list_optimizers() if optimizer not in inner_optimizers
        ]
        TrainerIntegration(model, self._options, optimizers, (), None)

    def _track_state(self, model: nn.Module, state: SyncMethod | None) -> None:
        """Record the final `state.stats()` when `model` is freed, so `state` can be freed too."""
        self._has_logged_status = True
        if state is not None and state.config.coordinator:
            self._elastic_states.append(state)
        self._is_rank_zero = dist.get_rank() == 0
        if state is not None and self._is_rank_zero:
            finalizer = weakref.finalize(model, lambda: self._final_stats.append(state.stats()))
            finalizer.atexit = False
            self._finalizers.append(finalizer)

    def _warn_if_uncompressed(self, optimizer: torch.optim.Optimizer) -> None:
        if self._has_logged_status:
            return
        # A checkpoint loader takes a step on zero gradients before training starts.
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        if any(gradient is not None and gradient.any() for gradient in gradients):
            self._has_logged_status = True
            self._log_on_rank_zero(
                "compresses nothing so far: the first optimizer step trained no DDP, FSDP2 or "
                "DeepSpeed model. Check that the script runs on several processes, and does not "
                "use the older FullyShardedDataParallel."
            )

    def _log_on_rank_zero(self, text: str) -> None:
        is_rank_zero = dist.get_rank() == 0 if dist.is_initialized() else self._is_rank_zero
        if is_rank_zero:
            logger.warning("vcllm-comm %s", text)


def _find_outermost_running_module(root: nn.Module) -> nn.Module:
    """A model whose top module is not sharded has several FSDP roots, which need one state."""
    model = root
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, nn.Module) and model in caller.modules():
            model = caller
    return model


def _format_summary(stats: Stats) -> str:
    return (
        f"sent {stats.overall_ratio:.1f}x fewer bytes in {stats.steps} steps: "
        f"{(stats.bytes_sent + stats.other_bytes_sent) / 1e6:,.1f} MB from rank 0, "
        f"at {stats.bits_per_value:.2f} bits a value. "
        f"Compression took {stats.encode_seconds + stats.decode_seconds:.1f} s, "
        f"and waiting for the link {stats.transfer_seconds:.1f} s"
    )
