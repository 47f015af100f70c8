"""Measures each tensor's relative compression error."""

import math
from collections import defaultdict

import numpy as np

from ..kernels import columns
from .tile_group import TileGroup


class RelativeErrorTracker:
    """Tracks each tensor's compression error. Not thread-safe."""

    def __init__(self) -> None:
        self.relative_error = 0.0
        self.relative_errors: dict[str, float] = {}
        """Each tensor's relative error. Like `relative_error`, it is of the last applied step."""
        self._signal_energies: defaultdict[str, float] = defaultdict(float)
        self._error_energies: defaultdict[str, float] = defaultdict(float)

    def add_tile_statistics(
        self, group: TileGroup, tile_statistics: np.ndarray, weight: float
    ) -> None:
        """Add the encoder's `tile_statistics` for `group`, which has `weight` in the mean."""
        selected_columns = tile_statistics[
            :, [columns.PRESCALE, columns.GRADIENT_RMS, columns.ERROR_ENERGY]
        ].astype(np.float64)
        power, scaled_rms, error_energy = np.where(
            np.isfinite(selected_columns).all(1), selected_columns.T, [[1], [0], [0]]
        )
        for totals, energies in (
            (self._signal_energies, scaled_rms**2 * group.batch.value_counts),
            (self._error_energies, error_energy),
        ):
            energy_by_tensor = np.bincount(group.name_indices, energies * (weight / power) ** 2)
            for name, energy in zip(group.names, energy_by_tensor.tolist(), strict=True):
                totals[name] += energy

    def end_step(self, was_applied: bool) -> None:
        signal_energies = {name: energy for name, energy in self._signal_energies.items() if energy}
        if was_applied:
            error_energy = sum(self._error_energies[name] for name in signal_energies)
            self.relative_error = (
                math.sqrt(error_energy / sum(signal_energies.values())) if signal_energies else 0.0
            )
            self.relative_errors = {
                name: math.sqrt(self._error_energies[name] / energy)
                for name, energy in signal_energies.items()
            }
        self._signal_energies.clear()
        self._error_energies.clear()
