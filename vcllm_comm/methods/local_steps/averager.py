"""The compressed all-reduce that averages a fragment's pseudo-gradients over machines."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...codec.encoder import EVEN
from ...config import Config
from ...exchange.operations import AllReduce, AveragePseudoGradients
from ...exchange.plan import Tensors, TensorSpec, TileRef
from ...exchange.reducer import Reducer
from ...exchange.rounds.collectives import Transcript
from ...exchange.step_status import create_collective_error
from ...network.membership import SyncGroup
from ...network.transport import Transport
from .outer import OuterOptimizer, scale_tensors, zero_masked
from .sync_statistics import SyncStatistics

# The minimum bits per value of a final sync, whose compression error no later sync delivers.
_MIN_FINAL_BITS = 4.0


class Averager:
    """Averages pseudo-gradients. Call `connect` with each new `SyncGroup`."""

    def __init__(self, specs: Sequence[TensorSpec], config: Config, transport: Transport) -> None:
        self._uses_error_feedback = config.error_feedback
        # The noise is uniform, because the inner optimizer has already scaled the updates.
        self.reducer = Reducer(specs, config, transport, EVEN)
        final_config = replace(config, bits=max(config.bits, _MIN_FINAL_BITS))
        self._final_reducer = Reducer(
            specs, final_config, transport, EVEN, codec_choice=self.reducer.codec_choice
        )
        self._reducers = self.reducer, self._final_reducer
        self.rate_biases = [reducer.record.rate_biases for reducer in self._reducers]

    def connect(self, group: SyncGroup) -> None:
        for reducer in self._reducers:
            reducer.status_transport = group.all_ranks
            reducer.connect(group.cross_machine)

    def compute_boosted_mean(
        self,
        group: SyncGroup,
        outer: OuterOptimizer,
        pseudo_gradient: Tensors,
        statistics: SyncStatistics,
        transcript: Transcript | None = None,
    ) -> Tensors:
        """Return the outer step's input. Overwrite `pseudo_gradient` with its delivered part."""

        def boost_mean(tiles: Sequence[TileRef], mean: Tensors) -> None:
            zero_masked(mean, statistics.pruned_masks)
            outer.boost_tiles(tiles, mean, statistics.step_scales)

        if self._uses_error_feedback:
            delivered, mean_residuals = pseudo_gradient, outer.mean_residuals
        else:
            # The whole pseudo-gradient counts as delivered, so the all-reduce overwrites a copy.
            delivered, mean_residuals = outer.copy_to_device(pseudo_gradient), {}
        operation = AveragePseudoGradients(
            outer.specs,
            outer.key,
            delivered=delivered,
            mean_residuals=mean_residuals,
            transform_mean=boost_mean,
            transcript=transcript,
        )
        return self._all_reduce(self.reducer, group, outer, operation)

    def compute_plain_mean(
        self,
        group: SyncGroup,
        outer: OuterOptimizer,
        pseudo_gradient: Tensors,
        flush_residuals: bool,
        transcript: Transcript | None = None,
    ) -> Tensors:
        """Return the unboosted mean, at `_MIN_FINAL_BITS` or more. Overwrites `pseudo_gradient`.

        With `flush_residuals`, `outer.mean_residuals` are added to the mean and cleared.
        """
        if flush_residuals:
            while outer.mean_residuals:
                tile, residual = outer.mean_residuals.popitem()
                alpha = group.machine_count / (group.weight or 1)
                tile.get_view(pseudo_gradient).add_(residual, alpha=alpha)
        operation = AveragePseudoGradients(
            outer.specs,
            outer.key,
            delivered=pseudo_gradient,
            mean_residuals={},
            transform_mean=lambda *_: None,
            transcript=transcript,
        )
        return self._all_reduce(self._final_reducer, group, outer, operation)

    def replay_mean(
        self,
        outer: OuterOptimizer,
        is_plain: bool,
        machine_count: int,
        packets: Sequence[torch.Tensor],
    ) -> Tensors:
        """Decode the mean of a sync that this machine missed from its recorded `packets`."""
        mean = outer.copy_to_device(outer.global_weights)
        reducer = self._final_reducer if is_plain else self.reducer
        reducer.replay_transcript(AllReduce(outer.specs, outer.key), machine_count, packets, mean)
        return mean

    def close(self) -> None:
        for reducer in self._reducers:
            reducer.close()
        self.reducer.codec_choice.close()

    def _all_reduce(
        self,
        reducer: Reducer,
        group: SyncGroup,
        outer: OuterOptimizer,
        operation: AveragePseudoGradients,
    ) -> Tensors:
        scale_tensors(operation.delivered, group.weight)
        mean = outer.copy_to_device(operation.delivered)
        if group.all_ranks is not group.cross_machine:
            group.all_ranks.channel.post_int_receives()  # For the step status.
        try:
            reducer.submit(operation, mean)
            status = reducer.flush().result()
        finally:
            scale_tensors(operation.delivered, 1 / (group.weight or 1))
        if status.overflowed:
            raise create_collective_error(
                "Some machine's weights are no longer finite. Restart from a checkpoint, with a "
                "lower learning rate or with gradient clipping."
            )
        reducer.record.end_step()
        return mean
