"""The outer optimizer: Nesterov SGD on the mean pseudo-gradient, one fragment at a time."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch

from ...compat import foreach
from ...config import Config
from ...exchange.plan import Tensors, TensorSpec, TileRef
from . import step_scale, whitening

_MAX_BOOST = 5.0


def compute_boost(config: Config, machine_count: int) -> float:
    """Return `outer_boost`, or the default factor that makes up for the mean's shrinkage.

    Machines' pseudo-gradients are nearly orthogonal, so their mean shrinks as `machine_count`
    grows. It also shrinks with more `local_steps` and fewer `bits`. The exponents are fitted.
    """
    shrinkage = (
        machine_count**0.3 * (config.local_steps / 10) ** 0.15 * max(1, 2 / config.bits) ** 0.1
    )
    return config.outer_boost or min(_MAX_BOOST, 1.8 * shrinkage)


class OuterOptimizer:
    """The outer optimizer's state and step for one rank's slices of one fragment.

    `global_weights` are equal on all machines. A machine's *pseudo-gradient* is its local weights
    minus the global weights: the updates that no sync has delivered yet. Its sign is the opposite
    of DiLoCo's, so the outer step adds it.
    """

    def __init__(
        self, key: str, specs: Sequence[TensorSpec], config: Config, device: torch.device
    ) -> None:
        self.key = key
        self.specs = tuple(specs)
        self.config = config
        self._device = device
        state_device = torch.device("cpu") if config.offload else device
        self.global_weights = _create_zeros(specs, state_device)
        self.momenta = _create_zeros(specs, state_device)
        self.mean_residuals: dict[TileRef, torch.Tensor] = {}
        """The mean's compression error, in the tiles that this rank owns."""
        self.boost = 1.0
        self.last_update_norm = 0.0
        self.step_scales = step_scale.create_initial_scales(specs)
        self.update_directions = np.zeros((len(specs), step_scale.SAMPLE_COUNT), np.float32)
        """For each slice, a sample of the exponentially decayed sum of its outer updates."""
        self.projections = np.zeros(len(specs), np.float32)
        """The inner products of the last local pseudo-gradient with the resulting directions."""

    def copy_to_device(self, weights: Tensors) -> Tensors:
        """Return a contiguous copy of `weights` on the device, in the global weights' dtypes."""
        copies = {
            spec.name: torch.empty(spec.shape, dtype=spec.dtype, device=self._device)
            for spec in self.specs
        }
        copy_tensors(copies, weights)
        return copies

    def subtract_global_weights(self, tensors: Tensors) -> None:
        add_tensors(tensors, self._fetch_global_weights(), -1)

    def add_global_weights(self, tensors: Tensors) -> None:
        add_tensors(tensors, self._fetch_global_weights())

    def compute_projections(self, gradient_samples: np.ndarray) -> np.ndarray:
        return (gradient_samples * self.update_directions).sum(1)

    def record_update(self, gradient_samples: np.ndarray, update: Tensors) -> None:
        """Add `update` to the directions, and project the local pseudo-gradient on them."""
        self.update_directions = step_scale.accumulate_directions(
            self.update_directions, step_scale.sample_tensors(update), self.step_scales
        )
        self.projections = self.compute_projections(gradient_samples)
        self.last_update_norm = compute_norm(update)

    def find_zero_masks(self, weights: Tensors, edited_flags: np.ndarray) -> Tensors:
        """Return the non-empty masks of weights that stayed zero, or that a script set to zero."""
        masks = {}
        for (name, global_weights), is_edited in zip(
            self.global_weights.items(), edited_flags.tolist(), strict=True
        ):
            masks[name] = weights[name] == 0
            if not is_edited:
                masks[name] &= global_weights.to(self._device) == 0
        if not masks:
            return {}
        has_zeros = torch.stack([mask.any() for mask in masks.values()]).tolist()
        return dict(compress(masks.items(), has_zeros))

    def compute_step_scales(
        self,
        step_scales: np.ndarray,
        projections_before: np.ndarray,
        projections_after: np.ndarray,
        is_edited: np.ndarray,
        is_stepped: np.ndarray,
    ) -> np.ndarray:
        config = self.config
        full_gain = config.outer_lr * self.boost * (1 + config.outer_momentum)
        adapted_scales = step_scale.adapt_scales(
            step_scales, projections_before, projections_after, full_gain
        )
        return step_scale.apply_cooldown(adapted_scales, is_edited, is_stepped, config.bits)

    def boost_tiles(self, tiles: Sequence[TileRef], mean: Tensors, step_scales: np.ndarray) -> None:
        """Whiten and scale `mean` in `tiles`. Only their owner does so, so rounding may vary."""
        if self.boost > 1:
            scales = dict(zip(self.global_weights, step_scales["scale"].tolist(), strict=True))
            matrices = [tile.get_view(mean) for tile in tiles]
            whitening.boost_matrices(matrices, [scales[tile.name] for tile in tiles], self.boost)

    def step(self, mean: Tensors, step_scales: np.ndarray, pruned_masks: Tensors) -> None:
        """Take a Nesterov step on the global weights, and overwrite `mean` with their update.

        Each operation rounds once, so that all hardware gives the same bits.
        """
        config = self.config
        self.step_scales = step_scales
        # The inner optimizer cannot see the mean residuals and relearns them, adding to overshoot.
        factors = np.where(step_scales["is_measured"], step_scales["scale"], 1)
        factor_by_name = dict(zip(self.global_weights, factors, strict=True))
        with torch.inference_mode():
            foreach.multiply(
                [*self.mean_residuals.values()],
                [float(factor_by_name[tile.name]) for tile in self.mean_residuals],
            )
        for name, (scale, cooldown_syncs, _) in zip(
            self.global_weights, step_scales.tolist(), strict=True
        ):
            update = mean[name]
            decay = scale * config.outer_momentum
            learning_rate = min(config.outer_lr, 1 + scale * (config.outer_lr - 1))
            momentum = self.momenta[name].to(self._device)
            momentum.mul_(decay).add_(update)
            update.add_(momentum * decay).mul_(learning_rate)
            global_weights = self.global_weights[name].to(self._device).add_(update)
            if cooldown_syncs:
                momentum.zero_()
            if name in pruned_masks:
                momentum.masked_fill_(pruned_masks[name], 0)
                global_weights.masked_fill_(pruned_masks[name], 0)
            if config.offload:
                self.momenta[name].copy_(momentum)
                self.global_weights[name].copy_(global_weights)

    def apply_plain_mean(self, mean: Tensors, pruned_masks: Tensors) -> None:
        """Add `mean` to the global weights, without momentum or a learning rate."""
        for name, global_weights in self.global_weights.items():
            global_weights.add_(mean[name].to(global_weights.device))
            if name in pruned_masks:
                global_weights.masked_fill_(pruned_masks[name].to(global_weights.device), 0)

    def adjust_correction(
        self, correction: Tensors, weights: Tensors, edited_flags: Sequence[bool]
    ) -> None:
        """Adapt `correction` to the changes in `weights` since their sync started.

        A correction subtracts a difference that is several steps old, which can amplify the inner
        optimizer's momentum. So as the step scale falls, it is interpolated towards a move halfway
        to the global weights, which is always a contraction.
        """
        rows = zip(
            self.global_weights.items(), self.step_scales.tolist(), edited_flags, strict=True
        )
        for (name, global_weights), (scale, _, is_measured), is_edited in rows:
            if is_edited:
                # The script may have pruned weights.
                correction[name].masked_fill_(weights[name] == 0, 0)
            elif is_measured and scale < 1:
                half_difference = (global_weights.to(self._device) - weights[name]).div_(2)
                correction[name].lerp_(half_difference, 1 - scale)

    def reset(self) -> None:
        """Reset all state except the global weights."""
        self.mean_residuals = {}
        self.step_scales = step_scale.create_initial_scales(self.specs)
        self.projections = np.zeros_like(self.projections)
        self.update_directions = np.zeros_like(self.update_directions)
        for momentum in self.momenta.values():
            momentum.zero_()

    def _fetch_global_weights(self) -> Tensors:
        return {name: tensor.to(self._device) for name, tensor in self.global_weights.items()}


def copy_tensors(targets: Tensors, sources: Tensors) -> None:
    foreach.copy([*targets.values()], [sources[name] for name in targets])


def add_tensors(targets: Tensors, sources: Tensors, alpha: float = 1) -> None:
    foreach.add([*targets.values()], [sources[name] for name in targets], alpha)


def compute_norm(tensors: Tensors) -> float:
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    return foreach.compute_norms([*tensors.values()], device).norm().item()


def zero_masked(targets: Tensors, masks: Tensors) -> None:
    for name, mask in masks.items():
        targets[name].masked_fill_(mask, 0)


def scale_tensors(targets: Tensors, factor: float) -> None:
    foreach.multiply([*targets.values()], factor)


def _create_zeros(specs: Sequence[TensorSpec], device: torch.device) -> Tensors:
    return {spec.name: torch.zeros(spec.shape, dtype=spec.dtype, device=device) for spec in specs}
