"""The collectives that a `Reducer` can run. Each plans its rounds and creates their tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from .plan import Planner, Round, Tensors, TensorSpec, TileRef, create_sorted_specs
from .rounds.collectives import Collectives, Transcript
from .rounds.scheduler import RoundTask


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Replace each tensor with its mean over ranks."""

    specs: tuple[TensorSpec, ...]
    """The tensors, in the order in which they are likely to be ready."""
    prefix: str = ""
    """The prefix of each shard's key, so that a step's all-reduces keep separate rate biases."""
    phase_count = 2
    """The number of transfer phases: reduce-scatter, all-gather or both."""
    uses_error_feedback = True

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """Create the operation for `tensors`, which are all submitted at once."""
        return cls(create_sorted_specs(tensors), prefix=f"{min(tensors, default='')}:")

    def plan_rounds(self, planner: Planner, exclude: Sequence[str]) -> list[Round]:
        return planner.plan_all_reduce(self.specs, exclude, self.prefix)

    def create_task(
        self, collectives: Collectives, round_: Round, tensors: Tensors
    ) -> RoundTask[None]:
        return collectives.all_reduce(round_, tensors)


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragePseudoGradients(AllReduce):
    """An all-reduce of pseudo-gradients, in which the caller handles the compression error."""

    delivered: Tensors
    """A copy of the input tensors, which is overwritten with the values that receivers decode."""
    mean_residuals: dict[TileRef, torch.Tensor]
    """The residual from compressing the means of the tiles that this rank owns."""
    transform_mean: Callable[[Sequence[TileRef], Tensors], None]
    """Modifies the mean of this rank's matrix tiles in place, before it is encoded."""
    transcript: Transcript | None = None

    def create_task(
        self, collectives: Collectives, round_: Round, tensors: Tensors
    ) -> RoundTask[None]:
        return collectives.average_pseudo_gradients(
            round_,
            tensors,
            self.delivered,
            self.mean_residuals,
            self.transform_mean,
            self.transcript,
        )


@dataclass(frozen=True, eq=False)
class ReduceScatter:
    """Replace the values that this rank owns with their mean. The rest are left undefined."""

    specs: tuple[TensorSpec, ...]
    phase_count = 1
    uses_error_feedback = True

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        return cls(create_sorted_specs(tensors))

    def plan_rounds(self, planner: Planner, exclude: Sequence[str]) -> list[Round]:
        return planner.plan_sharded(self.specs, exclude, "gradients")

    def create_task(
        self, collectives: Collectives, round_: Round, tensors: Tensors
    ) -> RoundTask[None]:
        return collectives.reduce_scatter(round_, tensors)


@dataclass(frozen=True, eq=False)
class GatherWeightDeltas:
    """All-gather weights as compressed deltas. All ranks, the owner too, get the same result."""

    specs: tuple[TensorSpec, ...]
    previous_weights: Mapping[TileRef, torch.Tensor] | None
    """The other ranks' current values of this rank's spans. If None, nothing is compressed."""
    phase_count = 1
    uses_error_feedback = False

    def plan_rounds(self, planner: Planner, exclude: Sequence[str]) -> list[Round]:
        return planner.plan_sharded(
            self.specs, ("*",) if self.previous_weights is None else exclude, "weights"
        )

    def create_task(
        self, collectives: Collectives, round_: Round, tensors: Tensors
    ) -> RoundTask[None]:
        return collectives.gather_weight_deltas(round_, tensors, self.previous_weights or {})


Operation = AllReduce | ReduceScatter | GatherWeightDeltas
