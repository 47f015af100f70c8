"""Detects whether a pass is training or evaluation, whichever module or method is called."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from ...compat.ddp import disable_dynamo, is_in_backward


class TrainingModeTracker:
    """A forward pass is training if its outermost module has gradients and training mode on.

    Frameworks gather weights with gradients off, so the mode is recorded when the pass begins.
    A script that trains in evaluation mode is detected by its backward passes.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.before_evaluation: Callable[[], None] | None = None
        self._outermost_module: nn.Module | None = None
        self._is_forward_training = self._is_backward_training = False
        self._was_in_eval_mode = self._is_training_in_eval_mode = False
        self._handles = [
            handle
            for module in dict.fromkeys(modules)
            for handle in (
                module.register_forward_pre_hook(self._begin_forward, prepend=True),
                module.register_forward_hook(self._end_forward, always_call=True),
            )
        ]

    def is_training(self) -> bool:
        """In backward, return the forward pass's result, so that both use the same weights."""
        if is_in_backward():
            self.record_backward()
            return self._is_backward_training
        return self._outermost_module is not None and self._is_forward_training

    def record_backward(self) -> None:
        self._is_training_in_eval_mode = self._was_in_eval_mode

    def notify_evaluation(self, *_: object) -> None:
        """Call `before_evaluation`, unless a forward pass is running. Also used as a hook."""
        if self.before_evaluation and self._outermost_module is None:
            self.before_evaluation()

    def close(self) -> None:
        self.before_evaluation = None
        for handle in self._handles:
            handle.remove()

    @disable_dynamo
    def _begin_forward(self, module: nn.Module, *_: object) -> None:
        if self._outermost_module not in (None, module) or is_in_backward():
            return
        has_gradients = torch.is_grad_enabled()
        self._is_forward_training = has_gradients and (
            module.training or self._is_training_in_eval_mode
        )
        if has_gradients:
            self._is_backward_training = self._is_forward_training
            self._was_in_eval_mode = not module.training
        if not self._is_forward_training:
            self.notify_evaluation()
        self._outermost_module = module

    @disable_dynamo
    def _end_forward(self, module: nn.Module, *_: object) -> None:
        if self._outermost_module is module:
            self._outermost_module = None

    def __reduce__(self) -> tuple[type, tuple[tuple[()]]]:
        """Pickle as a tracker with no modules, since a copy of the model is not registered."""
        return TrainingModeTracker, ((),)
