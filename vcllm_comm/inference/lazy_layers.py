"""Layer subclasses whose weight is a `LazyWeight`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .lazy import LazyWeight, SharedMatrix, WeightSource


def install_lazy_weight(
    layers: Sequence[Any], source: WeightSource, dtype: torch.dtype, device: torch.device
) -> None:
    """Tie `layers` to one LazyWeight. It is not a parameter, so optimizers and DDP ignore it."""
    weight = LazyWeight(SharedMatrix(source), dtype, device)
    weight.matrix.layers += layers
    for layer in layers:
        del layer.weight
        layer.__class__ = _create_lazy_class(layer.__class__)
        layer.weight = weight


@functools.cache
def _create_lazy_class(original_class: Any) -> type:
    """Subclass `original_class`, so that `isinstance` checks in PEFT and the model still pass."""

    class LazyLayer(original_class):
        weight: LazyWeight

        def __setattr__(self, name: str, value: Any) -> None:
            """Assigning `weight` unties the layer. A plain tensor restores its original class."""
            if name == "weight" and "weight" in vars(self):
                self.weight.matrix.layers.remove(self)
                del self.weight
                if not isinstance(value, LazyWeight):
                    self.__class__ = original_class
                    return setattr(self, name, value)
                value.matrix.layers.append(self)
            return super().__setattr__(name, value)

        def _apply(
            self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any
        ) -> Any:
            """Apply the dtype or device change of `to`, `cuda`, `half` etc. to the weight."""
            old_weight = self.weight
            target = fn(torch.empty(0, dtype=old_weight.dtype, device=old_weight.device))
            if (target.dtype, target.device) != (old_weight.dtype, old_weight.device):
                old_weight.source.move_to(target.device)
                new_weight = LazyWeight(old_weight.matrix, target.dtype, target.device)
                for layer in old_weight.matrix.layers:
                    vars(layer)["weight"] = new_weight
            return super()._apply(fn, *args, **kwargs)

        def _save_to_state_dict(
            self, destination: dict[str, Any], prefix: str, keep_vars: bool
        ) -> None:
            destination[f"{prefix}weight"] = self.weight
            super()._save_to_state_dict(destination, prefix, keep_vars)

        def _load_from_state_dict(
            self, state_dict: dict[str, Any], prefix: str, *args: Any
        ) -> None:
            loaded = state_dict.get(f"{prefix}weight", self.weight)
            if getattr(loaded, "matrix", None) is self.weight.matrix:
                state_dict.pop(f"{prefix}weight", None)
            else:
                self.weight.matrix.unpack()
            original_class._load_from_state_dict(self, state_dict, prefix, *args)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            """Return an ordinary layer with an unpacked weight, which PEFT can train fully."""
            layer = memo[id(self)] = original_class.__new__(original_class)
            state: Any = copy.deepcopy(vars(self), memo)
            weight = state.pop("weight")
            vars(layer).update(state)
            layer.weight = weight
            return layer

    LazyLayer.__name__ = LazyLayer.__qualname__ = f"Packed{original_class.__name__}"
    return LazyLayer
