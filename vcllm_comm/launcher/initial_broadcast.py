"""Limits DDP's and DeepSpeed's initial broadcast to the tensors that differ between ranks."""

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import utils
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint.consistency import COPY_ADVICE, describe_machines, gather_state_reports
from ..compat.patching import PatchSet
from ..deepspeed.internals import Engine
from ..errors import StateError
from ..kernels.transfers import to_memoryview
from ..network import connect
from ..network.validation import find_differing_tensors


class InitialBroadcast:
    def __init__(self) -> None:
        self._loaded_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._was_loaded = False
        self._patches = patches = PatchSet()

        def broadcast(
            original_sync: Callable[..., None],
            group: dist.ProcessGroup | None,
            tensors: list[torch.Tensor],
            *args: Any,
            **kwargs: Any,
        ) -> None:
            original_sync(group, self._find_differing_tensors(group, tensors), *args, **kwargs)

        patches.wrap_method(utils, "_sync_params_and_buffers", broadcast)
        patches.surround_method(nn.Module, "load_state_dict", self._wrap_load_state_dict)
        patches.surround_method(DistributedDataParallel, "__init__", self._track_loaded_weights)

    def patch_deepspeed(self, deepspeed: Any) -> None:
        @contextmanager
        def wrap_broadcast_model(engine: Engine) -> Iterator[None]:
            tensors = [parameter.data for parameter in engine.module.parameters()]
            with self._track_loaded_weights(engine, engine.module):
                differing_pointers = {
                    tensor.data_ptr() for tensor in self._find_differing_tensors(None, tensors)
                }

            def broadcast(
                original_broadcast: Callable[..., Any],
                /,
                tensor: torch.Tensor,
                *args: Any,
                **kwargs: Any,
            ) -> None:
                if tensor.data_ptr() in differing_pointers:
                    original_broadcast(tensor, *args, **kwargs)

            with PatchSet().wrap_method(deepspeed.comm, "broadcast", broadcast):
                yield

        self._patches.surround_method(
            deepspeed.DeepSpeedEngine, "_broadcast_model", wrap_broadcast_model
        )

    @contextmanager
    def _wrap_load_state_dict(self, module: nn.Module, /, *_: Any, **__: Any) -> Iterator[None]:
        yield
        self._loaded_modules.add(module)

    @contextmanager
    def _track_loaded_weights(
        self, _: Any, /, module: nn.Module, *__: Any, **___: Any
    ) -> Iterator[None]:
        """Set `_was_loaded` to whether `load_state_dict` has run on `module` or a submodule."""
        previous_value = self._was_loaded
        self._was_loaded = any(submodule in self._loaded_modules for submodule in module.modules())
        try:
            yield
        finally:
            self._was_loaded = previous_value

    def _find_differing_tensors(
        self, group: dist.ProcessGroup | None, tensors: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        if not tensors:
            return []
        transport = connect.create_transport(group, tensors[0].device)
        dense_tensors = {
            str(index): tensor
            for index, tensor in enumerate(tensors)
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided
        }
        matching_keys = dense_tensors.keys() - find_differing_tensors(
            transport, dense_tensors, _compute_crcs
        )
        if len(matching_keys) < len(tensors):
            with gather_state_reports(transport, is_loading=False) as (report, reports):
                report["was_loaded"] = self._was_loaded
            loaded_reports = [report for report in reports if report["was_loaded"]]
            if loaded_reports and not reports[0]["was_loaded"]:
                raise StateError(
                    f"Weights were loaded on {describe_machines(loaded_reports)}, and none on "
                    f"{describe_machines(reports[:1])}, whose weights would overwrite them. "
                    f"{COPY_ADVICE}"
                )
        return [tensor for index, tensor in enumerate(tensors) if str(index) not in matching_keys]


def _compute_crcs(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Unlike a sum, a CRC detects permuted values."""
    return [zlib.crc32(to_memoryview(tensor)) if tensor.numel() else 0 for tensor in tensors]
