"""All-gathers updated weights as compressed deltas, and repairs replicas that have diverged."""

import logging
from collections.abc import Callable

from ...exchange.operations import GatherWeightDeltas
from ...exchange.plan import Tensors, create_sorted_specs
from ...network.validation import find_differing_tensors
from .reducer import GradientReducer

logger = logging.getLogger("vcllm_comm")


class DeltaGathers:
    def __init__(self, reducer: GradientReducer) -> None:
        self._reducer = reducer
        self._repaired_names: set[str] = set()

    def prepare_gather(self, weights: Tensors) -> Callable[[], None]:
        """Copy this rank's weights before the update, and return the all-gather to run after it."""
        reducer = self._reducer
        specs = create_sorted_specs(weights)
        previous_weights = {
            span: span.get_view(weights).clone()
            for round_ in reducer.plan_rounds(GatherWeightDeltas(specs, previous_weights={}))
            if not round_.is_uncompressed
            for span in round_.shards[reducer.transport.rank].spans
        }

        def gather_deltas() -> None:
            reducer.exchange_and_check(GatherWeightDeltas(specs, previous_weights), weights)
            # Adding deltas keeps replicas equal only if they were equal before, and a rank may
            # have modified its local weights.
            if differing_weights := find_differing_tensors(reducer.transport, weights):
                self._warn_of_divergence(set(differing_weights))
                self.gather_uncompressed(differing_weights)

        return gather_deltas

    def gather_uncompressed(self, weights: Tensors) -> None:
        self._reducer.exchange_and_check(
            GatherWeightDeltas(create_sorted_specs(weights), previous_weights=None), weights
        )

    def _warn_of_divergence(self, names: set[str]) -> None:
        if unreported_names := sorted(names - self._repaired_names):
            self._repaired_names |= names
            logger.warning(
                "%s differed between ranks, so the owners' values were sent uncompressed. If a "
                "rank writes to them in each step, add them to exclude.",
                unreported_names,
            )
