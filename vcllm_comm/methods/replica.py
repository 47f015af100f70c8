"""`Replica`: an adapter's description of one rank's copy of the model."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat.dtensor import get_local_shard
from ..compat.modules import get_non_persistent_buffers, strip_compile_prefix
from ..errors import ConfigError
from ..exchange.plan import Tensors, TensorSpec
from ..network.transport import Transport
from ..network.validation import find_differing_tensors


@dataclass(frozen=True)
class Replica:
    module: nn.Module
    trained_parameters: Mapping[str, nn.Parameter]
    get_optimizer_weights: Callable[[nn.Parameter], torch.Tensor] = get_local_shard
    """Returns what the optimizer updates: the parameter, its shard, or its fp32 master copy."""
    on_weights_changed: Callable[[Collection[str]], None] = lambda names: None
    ignored_names: Collection[str] = ()
    """Parameters and buffers that are allowed to differ between ranks."""
    engine: Any = None
    """If the framework steps its own optimizer, an object with `state_dict` and `schedulers`."""

    def get_weights(self, names: Collection[str] | None = None) -> Tensors:
        """Return the weights in `names`, or all. Not cached: a framework may reallocate them."""
        selected_names = self.trained_parameters if names is None else names
        return {
            name: as_real(self.get_optimizer_weights(self.trained_parameters[name]))
            for name in selected_names
        }

    def get_specs(self) -> list[TensorSpec]:
        """Return the specs of the pseudo-gradients, whose dtype is fp32 or wider."""
        return [
            TensorSpec(name, tuple(weight.shape), torch.promote_types(weight.dtype, torch.float32))
            for name, weight in self.get_weights().items()
        ]

    def get_untrained_parameters(self) -> dict[str, nn.Parameter]:
        named_parameters = (
            (strip_compile_prefix(name), parameter)
            for name, parameter in self.module.named_parameters()
        )
        return {
            name: parameter
            for name, parameter in named_parameters
            if name not in self.trained_parameters and name not in self.ignored_names
        }

    def get_frozen_weights(self) -> dict[str, torch.Tensor]:
        """Return the values of the untrained parameters, which a script may still write to."""
        return _filter_plain_tensors(
            {name: get_local_shard(p) for name, p in self.get_untrained_parameters().items()}
        )

    def get_buffers(self) -> dict[str, torch.Tensor]:
        """Return the persistent buffers. The others are caches, whose shapes may differ by rank."""
        persistent_buffers = {
            strip_compile_prefix(f"{prefix}.{name}".removeprefix(".")): buffer.data
            for prefix, module in self.module.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in get_non_persistent_buffers(module)
        }
        return _filter_plain_tensors(
            {
                name: buffer
                for name, buffer in persistent_buffers.items()
                if name not in self.ignored_names
            }
        )

    def get_unsynced_tensors(self) -> dict[str, torch.Tensor]:
        """Return the frozen parameters and the buffers, which background syncs do not send."""
        return self.get_frozen_weights() | self.get_buffers()

    def require_none_unfrozen(self) -> None:
        for name, parameter in self.get_untrained_parameters().items():
            if parameter.requires_grad:
                raise ConfigError(
                    f"{name} was frozen when local_steps was set up, so the machines would "
                    "diverge. Set up with requires_grad=True, then freeze it until it should train."
                )


def average_differing_tensors(transport: Transport, tensors: Tensors) -> dict[str, torch.Tensor]:
    """Return uncompressed means of the tensors that differ by rank. Integers get rank 0's."""
    means = {}
    for name, tensor in find_differing_tensors(transport, tensors).items():
        mean = means[name] = tensor.clone(memory_format=torch.contiguous_format)
        if (real := as_real(mean)).is_floating_point():
            contribution = (
                real.to(torch.promote_types(real.dtype, torch.float32)) / transport.world_size
            )
            real.copy_(transport.start_all_reduce(contribution)())
        else:
            transport.broadcast_tensor(0, mean.view(-1).view(torch.uint8))
    return means


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _filter_plain_tensors(tensors: Tensors) -> dict[str, torch.Tensor]:
    """Drop subclass, sparse and quantised tensors, which cannot be compared bitwise."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    }
