"""Distinguishes the inner optimizer's updates from a script's direct edits to the weights."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import torch

from ...compat import foreach
from ...exchange.plan import Tensors

EDITED, STEPPED = range(2)


class WeightChangeDetector:
    """Flags each slice whose norm changes during a step (`STEPPED`) or between steps (`EDITED`).

    It never synchronizes with the GPU. Version counters would miss a write through `.data`.
    """

    def __init__(
        self,
        get_slices: Callable[[], Iterable[Tensors]],
        slice_counts: Sequence[int],
        device: torch.device,
    ) -> None:
        self._get_slices = get_slices
        self._device = device
        self._all_flags = torch.zeros(2, sum(slice_counts), dtype=torch.bool, device=device)
        bounds = pairwise(accumulate(slice_counts, initial=0))
        self.flags = [self._all_flags[:, start:stop] for start, stop in bounds]
        """For each fragment, its slices' `EDITED` and `STEPPED` flags since it was last sent."""
        self.reset_baseline()

    def reset_baseline(self) -> None:
        """Store the current norms without setting a flag, as after applying a sync's result."""
        self._norms = self._compute_norms()
        self._is_in_step = False

    def record_step_start(self) -> None:
        if not self._is_in_step:
            self.record_changes(EDITED)
            self._is_in_step = True

    def record_changes(self, cause: int) -> None:
        """Set flag `cause` for the slices whose norms differ from the baseline."""
        previous_norms = self._norms
        self.reset_baseline()
        self._all_flags[cause] |= self._norms != previous_norms

    def pop_flags(self, fragment_index: int) -> torch.Tensor:
        flags = self.flags[fragment_index].clone()
        self.flags[fragment_index].zero_()
        return flags

    def _compute_norms(self) -> torch.Tensor:
        tensors = [tensor for slices in self._get_slices() for tensor in slices.values()]
        return foreach.compute_norms(tensors, self._device)
