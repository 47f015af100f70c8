"""Error feedback: the compression error is stored as a residual, and added to later gradients."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch

from ... import kernels
from ...codec import matrices
from ...codec.encoder import Encoder, use_codec_context
from ...config import Config
from ...exchange import plan
from ...exchange.plan import Ownership, Shard, Tensors, TensorSpec, TileRef
from ...exchange.tile_group import GROUP_CACHE_SIZE, TileGroup
from ...kernels import columns
from ...kernels.batch import Feedback, TileOffsets
from ...kernels.transfers import fetch_arrays
from .residual_storage import TileStorage


def compute_feedback_fraction(bits: float) -> float:
    """Return the fraction of the residual that a step adds to its gradient. See docs/design.md.

    At high `bits`, adding all of it would double the noise. At low `bits`, the residual is mostly
    values that were rounded to zero, and a larger fraction sends those sooner.
    """
    return float(np.interp(bits, (0.5, 2), (0.9, 0.5)))


class ResidualStore:
    """The residual of each parameter, in units of the unscaled mean gradient.

    A rank encodes each tile once per collective, as a contributor or as its owner, so one buffer
    serves both the reduce-scatter and the all-gather. Summed over ranks, the residuals are the
    accumulated difference between the true means and the decoded ones.
    """

    def __init__(
        self, specs: Sequence[TensorSpec], config: Config, encoder: Encoder, ownership: Ownership
    ) -> None:
        self.loss_scale: float | None = None
        """If set, residuals are backed up, so that a skipped step can be undone."""
        self._device = encoder.device
        self.shaping = encoder.shaping
        self._storage = TileStorage(config.state_dtype, encoder.device)
        self._ownership = ownership
        self._external_buffers: dict[str, torch.Tensor] = {}
        self._frozen_residuals: dict[str, torch.Tensor] = {}
        self.add_specs(specs)
        self._max_batch_size = plan.compute_limits(
            self._device.type, config, is_video=False
        ).max_batch_values
        self._get_group = lru_cache(GROUP_CACHE_SIZE)(
            lambda tiles: TileGroup([Shard("", torch.float32, tiles)], encoder)
        )
        self._backups: dict[TileGroup, torch.Tensor] = {}
        self._has_irreversible_changes = False
        self._releases: list[tuple[TileGroup, torch.Tensor]] = []
        self._tiles_to_free: list[TileRef] = []
        self._has_released = False

    @property
    def may_have_unowned_residuals(self) -> bool:
        """Whether tiles that this rank does not encode may have a nonzero residual."""
        return (
            self._storage.has_host_residuals or bool(self._external_buffers) or self._has_released
        )

    def __contains__(self, name: str) -> bool:
        return name in self._storage.shapes

    def add_specs(self, specs: Iterable[TensorSpec]) -> None:
        """Start tracking residuals for any new `specs`, such as parameters just unfrozen."""
        for spec in specs:
            if spec.name in self:
                continue
            self._storage.shapes[spec.name] = spec.shape
            self._storage.write(spec.name, self._frozen_residuals.pop(spec.name, None))

    def store_frozen_residuals(self, residuals: Mapping[str, torch.Tensor]) -> None:
        """Store frozen parameters' loaded residuals, since a script may unfreeze them later."""
        self._frozen_residuals = {
            name: residual.to("cpu", copy=True) for name, residual in residuals.items()
        }

    def open_feedback(self, group: TileGroup, weight: float) -> AbstractContextManager[Feedback]:
        return self.open_for_update(group, weight, compute_feedback_fraction(self.shaping.bits))

    @contextmanager
    def open_for_update(
        self, group: TileGroup, weight: float, fraction: float
    ) -> Iterator[Feedback]:
        """Yield the group's residual to update in place, backing it up if `loss_scale` is set.

        The group's values have `weight` in the mean. The residual is multiplied by `fraction`
        before it is added to them.
        """
        if self.loss_scale is None or group.names[0] in self._external_buffers:
            self._has_irreversible_changes = True
        elif group not in self._backups:
            self._backups[group] = torch.cat(self._storage.get_tile_buffers(group.tiles))
        with self._open_offsets(group, write_back=True) as offsets:
            yield Feedback(offsets, (self.loss_scale or 1.0) / weight, fraction)

    def use_external_buffer(self, name: str, buffer: torch.Tensor, should_copy: bool) -> None:
        """Store `name`'s residual in the caller's `buffer`. If `should_copy`, copy it there."""
        if should_copy and name not in self._external_buffers:
            buffer.copy_(self._storage.read(name))
        elif should_copy and self._external_buffers[name].data_ptr() != buffer.data_ptr():
            buffer.copy_(self._external_buffers[name])
        self._external_buffers[name] = buffer
        self._storage.shapes[name] = tuple(buffer.shape)
        self._storage.write(name, None)

    def commit(self) -> None:
        for tile in self._tiles_to_free:
            self._storage.free_tile(tile)
        self._backups = {}
        self._has_irreversible_changes = False
        self._tiles_to_free = []

    def roll_back(self) -> None:
        """Undo the step's changes to the residuals, or zero them if there is no backup.

        Without `loss_scale` no backup is made, since skipped steps are too rare to justify it.
        """
        if self._has_irreversible_changes:
            self.load_state_dict({})
        with use_codec_context(self._device):
            # Restore in reverse order: a tile's first backup is the one from before the step.
            for group, backup in reversed(self._backups.items()):
                buffers = self._storage.get_tile_buffers(group.tiles)
                torch.split_with_sizes_copy(backup, [*map(len, buffers)], out=buffers)
        self._tiles_to_free = []
        self.commit()

    def move_all_to_host(self) -> None:
        """Move all residuals to the host, so that a new plan can split them into other tiles."""
        self.commit()
        for name in self._storage.shapes:
            self._storage.move_to_host(name)

    def release_all(self, tensors: Tensors, rank_count: int) -> None:
        """Add all releasable residuals to `tensors`, which are about to be sent uncompressed."""
        for name in filter(self._storage.is_on_host, tensors):
            self._storage.move_to_host(name)
        tiles = (tile for name in tensors if name in self for tile in self._get_tiles(name))
        self.release(tiles, tensors, rank_count)

    def release(self, tiles: Iterable[TileRef], tensors: Tensors, rank_count: int) -> None:
        """Add the residuals of `tiles` to `tensors`. Tiles left at zero are freed at `commit`."""
        nonzero_tiles = [
            t
            for t in tiles
            if t.name in self._external_buffers or self._storage.may_have_residual(t)
        ]
        device_kernels = kernels.get_kernels(self._device)
        self._has_released = self._has_released or bool(nonzero_tiles)
        for dtype in dict.fromkeys(tensors[tile.name].dtype for tile in nonzero_tiles):
            for group in self._create_groups(
                [t for t in nonzero_tiles if tensors[t.name].dtype == dtype]
            ):
                # Use an owner's weight of 1 and scale by `fraction`. With a weight of
                # 1 / rank_count, the residual limit would clip most of it if there are many ranks.
                with self.open_for_update(group, weight=1, fraction=rank_count) as feedback:
                    offsets = group.get_offsets(tensors)
                    has_residual = device_kernels.flush_residuals(
                        group.batch, offsets, feedback, self.shaping
                    )
                self._releases.append((group, has_residual))

    def get_pending_tensors(self) -> list[torch.Tensor]:
        """Return, for each released group, device flags for whether any residual remains."""
        return [has_residual for _, has_residual in self._releases]

    def process_results(self, arrays: Sequence[np.ndarray]) -> None:
        for (group, _), has_residual in zip(self._releases, arrays, strict=True):
            if not has_residual.any():
                self._tiles_to_free += group.tiles
        self._releases = []

    def cancel_tile_freeing(self) -> None:
        """Cancel the freeing of tiles that `release` emptied, since they may be encoded again."""
        self._tiles_to_free = []

    def compute_norms(self) -> dict[str, float]:
        """Return each parameter's residual norm, computed without a full copy or overflow."""
        storage = self._storage
        device_kernels = kernels.get_kernels(self._device)
        squared_norms = {name: storage.compute_host_squared_norm(name) for name in storage.shapes}
        groups = self._create_groups(
            [tile for name in squared_norms for tile in storage.get_device_tiles(name)]
        )
        groups += [
            group
            for name in self._external_buffers
            for group in self._create_groups(self._get_tiles(name))
        ]

        def measure_group(group: TileGroup) -> torch.Tensor:
            with self._open_offsets(group, write_back=False) as offsets:
                return device_kernels.measure_tiles(group.batch, offsets)

        with use_codec_context(self._device):
            statistics = fetch_arrays([*map(measure_group, groups)])
        for group, tile_statistics in zip(groups, statistics, strict=True):
            rms_values = (
                tile_statistics[:, columns.GRADIENT_RMS].astype(np.float64)
                / tile_statistics[:, columns.PRESCALE]
            )
            for tile, rms in zip(group.tiles, rms_values.tolist(), strict=True):
                squared_norms[tile.name] += rms**2 * tile.region.size
        return {name: squared_norm**0.5 for name, squared_norm in squared_norms.items()}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return a copy of each parameter's residual, on the CPU."""
        external = {
            name: residual.to("cpu", copy=True) for name, residual in self._external_buffers.items()
        }
        names = self._storage.shapes
        return {n: external[n] if n in external else self._storage.read(n) for n in names}

    def load_state_dict(self, residuals: Mapping[str, torch.Tensor]) -> None:
        """Replace the residuals. A parameter that is missing from `residuals` gets zeros."""
        for name in self._storage.shapes:
            if (buffer := self._external_buffers.get(name)) is None:
                self._storage.write(name, residuals.get(name))
            elif name in residuals:
                buffer.copy_(residuals[name])
            else:
                buffer.zero_()
        self.commit()

    def _open_offsets(
        self, group: TileGroup, write_back: bool
    ) -> AbstractContextManager[TileOffsets]:
        if group.names[0] in self._external_buffers:
            return nullcontext(group.get_residual_offsets(self._external_buffers))
        return self._storage.open_group(group, write_back)

    def _get_tiles(self, name: str) -> list[TileRef]:
        if name in self._external_buffers or self._storage.is_on_host(name):
            # Under FSDP2 the owners' shards are not contiguous, so no tile may span two.
            shape = self._storage.shapes[name]
            spans = pairwise(self._ownership.get(name, (0, math.prod(shape))))
            return [
                TileRef(name, region)
                for span in spans
                for region in matrices.split_into_tiles(shape, span)
            ]
        return self._storage.get_device_tiles(name)

    def _create_groups(self, tiles: Sequence[TileRef]) -> list[TileGroup]:
        runs = plan.split_by_size([tile.region.memory_cost for tile in tiles], self._max_batch_size)
        return [self._get_group(tuple(tiles[run])) for run in runs]
