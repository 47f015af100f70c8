"""Counts a rank's optimizer steps, including skipped ones."""

from collections.abc import Callable

import torch

from ...compat.gradients import get_version, is_zero


class StepCounter:
    """Calls `record_step` once per optimizer step, including steps that a loss scaler skips.

    A scaler may skip a step on only one machine, and then does not call the optimizer. If that
    machine's count fell behind, the others would wait for its sync while it waits for them in one
    of the script's collectives. So discarded gradients count as a step.
    """

    def __init__(
        self,
        prepare_step: Callable[[], object],
        record_step: Callable[[], None],
        finish_training: Callable[[], None],
    ) -> None:
        self.prepare_step = prepare_step
        """Called before a step changes the weights."""
        self.record_step = record_step
        """Called after each step."""
        self.finish_training = finish_training
        """Called when training ends."""
        self.is_paused = False
        """Whether backward passes are ignored, as they are between a trainer's runs."""
        self.parameters: list[torch.Tensor] = []
        """The optimizer's parameters only, since a script may never clear other gradients."""
        self._gradient_versions: set[tuple[int, int]] = set()
        self.reset()

    def reset(self) -> None:
        """Ignore steps until the next backward pass, since checkpoint loaders take dummy steps."""
        self._is_counting = self._is_step_pending = self._was_step_skipped = False
        self.is_in_backward = False

    def record_backward_start(self) -> None:
        self.is_in_backward = True
        if self._is_step_pending and self._were_gradients_discarded():
            self._is_step_pending = False
            self._was_step_skipped = True

    def record_backward_end(self, is_reduced: bool) -> None:
        """`is_reduced` is False for a backward pass under `no_sync`."""
        self.prepare_step()
        was_step_skipped = self._was_step_skipped
        self._was_step_skipped = False
        self._is_counting = True
        self.is_in_backward = False
        self._is_step_pending |= is_reduced
        self._gradient_versions = self._get_gradient_versions()
        if was_step_skipped:
            self.record_step()

    def record_optimizer_step(self) -> None:
        self._is_step_pending = self.is_in_backward = False
        if self._is_counting:
            self.record_step()

    def flush_pending_step(self) -> None:
        """Count a backward pass that no optimizer step has followed. Call it between steps."""
        if self._is_step_pending:
            self.record_optimizer_step()

    def _were_gradients_discarded(self) -> bool:
        """Whether all gradients were cleared since the last backward pass.

        Version counters are checked first, since reading the values synchronizes with the GPU.
        """
        if self._gradient_versions & self._get_gradient_versions():
            return False
        return all(p.grad is None or is_zero(p.grad) for p in self.parameters)

    def _get_gradient_versions(self) -> set[tuple[int, int]]:
        return {(id(p), get_version(p.grad)) for p in self.parameters if p.grad is not None}
