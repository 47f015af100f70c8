"""`EveryStepState`: the base class of the states that compress each step's gradients."""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...checkpoint.consistency import Report, describe_run_and_step, gather_state_reports
from ...checkpoint.files import Checkpoint
from ...checkpoint.state import EVERY_STEP, Block, RankLayout, RankState, require_valid
from ...compat.modules import strip_checkpoint_prefix
from ...config import DefaultBits
from ...network import control
from ...parameters import describe_coverage
from ...stats import Stats
from ..base import StateReader, SyncMethod
from ..initial_weights import InitialWeights
from ..replica import Replica
from . import optimizers, scalers
from .reducer import GradientReducer

logger = logging.getLogger("vcllm_comm")

_RESIDUAL_KEY = "carried_error"


class EveryStepState(SyncMethod):
    def __init__(
        self,
        reducers: Mapping[str, GradientReducer],
        parameters: Iterable[torch.Tensor],
        replica: Replica | None = None,
    ) -> None:
        """`reducers` are keyed by expert group, where "" is for the non-expert parameters."""
        self._reducers, self._reducer = reducers, reducers[""]
        super().__init__(self._reducer.config, self._reducer.transport)
        self._parameter_ids = {*map(id, parameters)}
        self._scaler: torch.amp.GradScaler | None = None
        self._initial_weights = InitialWeights(replica) if replica else None
        self._has_started = False
        self._loaded_report: Report = {}
        self._reducer.codec_choice.retain_sessions()
        scalers.install_patches()
        self._adjust_default_bits()

    @property
    def step(self) -> int:
        return self._reducer.steps.count

    def stats(self) -> Stats:
        return self._reducer.get_stats(*[*self._reducers.values()][1:])

    def describe(self) -> str:
        specs = [spec for reducer in self._reducers.values() for spec in reducer.specs]
        config = self.config
        engine = self._reducer.engine_name
        text = (
            f"compresses {describe_coverage(specs, config)} gradient values to {config.bits:g} bits"
        )
        if config.weight_bits is not None:
            text += f", and the gathered weights to {config.weight_bits:g} bits,"
        return f"{text} with {engine}"

    def attach_optimizers(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._scaler = scaler if scaler and scaler.is_enabled() else None

    def skip_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Roll back the residuals if `optimizer`, whose step the scaler skipped, trains this model.

        The overflow may have been in another model's gradients.
        """
        if any(id(p) in self._parameter_ids for g in optimizer.param_groups for p in g["params"]):
            self._reducer.steps.roll_back()

    def commit_step(self) -> None:
        self._reducer.steps.commit()

    def prepare_step(self) -> None:
        """Call before each step's first transfer. The first call agrees on the initial state.

        `load_state_dict` does not communicate, so the ranks compare their loaded states here. After
        a later load, the step status compares the run id and step.
        """
        self.require_open()
        if not self._has_started:
            with gather_state_reports(self.transport, is_loading=False) as (report, reports):
                report |= self._loaded_report | {"run": self._propose_run_id(), "step": self.step}
                if self._initial_weights:
                    report |= self._initial_weights.create_report()
            if self._initial_weights:
                self._initial_weights.reconcile_weights(reports, self.transport)
            self._apply_report(next((r for r in reports if r.get("run_and_step")), reports[0]))
            self._has_started = True
            self._initial_weights = None
            self._loaded_report = {}
            self._adjust_default_bits()
        self._reducer.status_exchange.run_and_step = [self.run_id, self.step]

    def _track_loss_scale(self, scaler: torch.amp.GradScaler | None = None) -> float | None:
        """Return this backward pass's loss scale, and listen for its scaler's next step."""
        if (scaler := scalers.get_active_scaler() or scaler or self._scaler) is None:
            return None
        scalers.add_listener(scaler, self)
        return scaler.get_scale()

    def _has_muon(self) -> bool:
        return optimizers.has_muon(self._parameter_ids)

    def _adjust_default_bits(self) -> None:
        """Raise a default `bits` for Muon, which may be created before or after `register`."""
        bits = self.config.bits
        can_override = isinstance(bits, DefaultBits) and bits != optimizers.MUON_BITS
        with self.transport.exclude_from_stats():
            muon_by_rank = control.all_gather_json(
                self.transport, can_override and self._has_muon()
            )
        if any(muon_by_rank):
            for reducer in self._reducers.values():
                reducer.set_bits(optimizers.MUON_BITS)
            self.config = self._reducer.config
            if self.transport.global_rank == 0:
                logger.info(
                    "bits is %g by default, because the optimizer is Muon.", self.config.bits
                )

    @property
    def _rank_layout(self) -> RankLayout:
        transports = [reducer.transport for reducer in self._reducers.values()]
        shard_counts = [
            transport.shard_transport.world_size if transport.shard_transport else 1
            for transport in transports
        ]
        return RankLayout(self.transport.global_rank, dist.get_world_size(), max(shard_counts))

    def _create_snapshot(self) -> RankState:
        details: dict[str, Any] = {
            "masks": {},
            "frozen": self._get_shapes(frozen=True),
            "rate_biases": {group: r.steps.rate_biases for group, r in self._reducers.items()},
            "codec": self._reducer.codec_choice.codec.name,
        }
        stores = filter(None, (reducer.residuals for reducer in self._reducers.values()))
        residuals = (item for store in stores for item in store.state_dict().items())
        blocks = [
            Block(_RESIDUAL_KEY, strip_checkpoint_prefix(name), (), residual)
            for name, residual in residuals
        ]
        for reducer in self._reducers.values():
            mask_counts, bitmaps = reducer.mask_tracker.export_masks()
            details["masks"] |= mask_counts
            blocks += bitmaps
        shapes = self._get_shapes(frozen=False)
        return RankState(
            EVERY_STEP, self.run_id, self.step, self._rank_layout, shapes, details, blocks
        )

    def _restore_state(
        self,
        read_states: StateReader,
        advice: str,
        skip_collectives: bool,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        layout = self._rank_layout
        with gather_state_reports(None if skip_collectives else self.transport, True, advice) as (
            report,
            reports,
        ):
            states = read_states()
            for state in states:
                state.require_compatible(
                    EVERY_STEP, self._get_shapes(frozen=False), self._get_shapes(frozen=True)
                )
            usable_states = [
                state for state in states if state.layout.shard_count == layout.shard_count
            ]
            if self._reducer.depends_on_world_size:
                usable_states = [
                    state for state in usable_states if state.layout.world_size == layout.world_size
                ]
            inherited_states = [
                s for s in usable_states if s.layout.rank % layout.world_size == layout.rank
            ]
            residuals = self._sum_residuals(inherited_states)
            matching_state = next((state for state in states if state.layout == layout), None)
            biases = matching_state.details["rate_biases"] if matching_state else {}
            bias_values = [bias for by_key in biases.values() for bias in by_key.values()]
            require_valid(all(map(math.isfinite, bias_values)), "rate bias")
            masks = {
                group: r.mask_tracker.read_masks(matching_state)
                for group, r in self._reducers.items()
            }
            # Whether a state was saved with this rank's exact layout.
            report["is_in_place"] = matching_state is not None
            if states:
                state = states[0]
                report |= {
                    "run_and_step": describe_run_and_step(states),
                    "run": state.run,
                    "step": state.step,
                }
                report["codec"] = state.details["codec"]

        # Even if no rank has a state, all need the same step count to reach `start_step` together.
        saved_step = checkpoint.trainer_step if checkpoint else None
        fallback = {"run": self.run_id, "step": self.step if saved_step is None else saved_step}
        is_same_codec = self._apply_report(
            next((r for r in reports if r.get("run_and_step")), fallback)
        )
        self._loaded_report = {key: report.get(key) for key in ("run_and_step", "codec")}
        for group, reducer in self._reducers.items():
            reducer.steps.resume(self.step, biases.get(group, {}) if is_same_codec else {})
            reducer.mask_tracker.load_masks(masks[group])
            if reducer.residuals:
                tracked_names = [
                    spec.name for spec in reducer.specs if spec.name in reducer.residuals
                ]
                reducer.residuals.load_state_dict(_pop_residuals(residuals, tracked_names))
                reducer.residuals.store_frozen_residuals(
                    _pop_residuals(residuals, [s.name for s in reducer.frozen_specs])
                )
        if matching_state and all(r["is_in_place"] for r in reports):
            self._restore_weights(matching_state)
        self._warn_of_dropped_residuals(states, usable_states, residuals, checkpoint)

    def _restore_weights(self, state: RankState) -> None:
        """Restore a subclass's extra tensors. Called only if every rank's saved layout matches."""

    def _close(self) -> None:
        for reducer in self._reducers.values():
            reducer.close()
        self._reducer.codec_choice.close()

    def _apply_report(self, report: Report) -> bool:
        """Use `report`'s run id, step and codec. Return whether that codec is available."""
        self.run_id = report["run"] or self.run_id
        for reducer in self._reducers.values():
            reducer.steps.count = report["step"]
        return self._reducer.codec_choice.restore_codec(report.get("codec"))

    def _sum_residuals(self, states: Sequence[RankState]) -> dict[str, torch.Tensor]:
        specs = (
            s
            for reducer in self._reducers.values()
            for s in (*reducer.specs, *reducer.frozen_specs)
        )
        shapes = {strip_checkpoint_prefix(spec.name): spec.shape for spec in specs}
        full_shapes = self._get_shapes(frozen=False) | self._get_shapes(frozen=True)
        residuals: dict[str, torch.Tensor] = {}
        saved_items = (
            item for state in states for item in state.get_tensors(_RESIDUAL_KEY).items()
        )
        for name, residual in saved_items:
            # Release 0.3.0 gave a residual its parameter's shape under FSDP2's `Shard(1)` too.
            has_parameter_shape = [*residual.shape] == full_shapes.get(name)
            if has_parameter_shape and residual.numel() == math.prod(shapes[name]):
                residual = residual.reshape(shapes[name])
            is_valid = residual.shape == shapes.get(name) and residual.isfinite().all()
            require_valid(is_valid, f"residual of {name}")
            residuals[name] = residuals[name] + residual if name in residuals else residual
        return residuals

    def _get_shapes(self, frozen: bool) -> dict[str, list[int]]:
        return {
            strip_checkpoint_prefix(spec.name): [*reducer.full_shapes.get(spec.name, spec.shape)]
            for reducer in self._reducers.values()
            for spec in (reducer.frozen_specs if frozen else reducer.specs)
        }

    def _warn_of_dropped_residuals(
        self,
        states: Sequence[RankState],
        usable_states: Sequence[RankState],
        unused_residuals: Mapping[str, torch.Tensor],
        checkpoint: Checkpoint | None,
    ) -> None:
        rank = self._rank_layout.rank
        saved_ranks = [state.layout.rank for state in states]
        cause = ""
        if checkpoint and not states:
            cause = f"{checkpoint.get_path(f'rank{rank}')} is missing"
        elif states and not usable_states:
            cause = "The state was saved with another shape of device mesh"
        elif states and rank < states[0].layout.world_size and rank not in saved_ranks:
            cause = f"The state was not saved by rank {rank}"
        elif unused_residuals:
            cause = f"These settings keep no error feedback for {[*unused_residuals]}"
        if cause:
            warnings.warn(
                f"{cause}. Training continues without that error-feedback residual, which is at "
                "most about one step's gradient.",
                stacklevel=4,
            )


def _pop_residuals(
    residuals: dict[str, torch.Tensor], names: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Pop `names` from `residuals`, which has unwrapped names. Key the result by `names`."""
    return {
        n: residuals.pop(strip_checkpoint_prefix(n))
        for n in names
        if strip_checkpoint_prefix(n) in residuals
    }
