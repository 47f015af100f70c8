"""One rank's encoding of shards to packets, with error feedback, and their decoding."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache

import torch

from ...codec import encoder as encoder_module
from ...codec.encoder import Encoder
from ...codec.engines.quant.codec import QuantCodec
from ...codec.engines.select import select_codec
from ...codec.rate import RateHistory
from ...errors import PacketError
from ...network.streams import StageTimer
from ..plan import Shard, Tensors, split_by_size
from ..residuals import Residuals
from ..tile_group import GROUP_CACHE_SIZE, TileGroup
from .step_record import StepRecord


class ShardCoder:
    """Encodes and decodes shards. `StepRecord` reads results later, so only the codec may sync."""

    def __init__(
        self,
        encoder: Encoder,
        residuals: Residuals | None,
        record: StepRecord,
        stage_timer: StageTimer,
        max_batch_values: int,
        is_gradients: bool = True,
    ) -> None:
        self.encoder = encoder
        self.residuals = residuals
        self.waits_for_host = encoder.codec.waits_for_host
        self._record = record
        self._stage_timer = stage_timer
        # With many ranks, a round's shards together would need too much scratch memory.
        self._max_batch_values = 0 if self.waits_for_host else max_batch_values
        self._is_gradients = is_gradients
        self._get_tile_group = lru_cache(GROUP_CACHE_SIZE)(
            lambda shards: TileGroup(shards, encoder)
        )
        self._get_weight_tensor = lru_cache(GROUP_CACHE_SIZE)(
            lambda weights: torch.tensor(weights, dtype=torch.float32, device=encoder.device)
        )
        self.get_packet_size = lru_cache(GROUP_CACHE_SIZE)(
            lambda shard: (
                encoder.compute_shard_size(TileGroup.get_tile_shapes(shard)) if shard.tiles else 0
            )
        )

    def encode(
        self,
        shards: Sequence[Shard],
        tensors: Tensors,
        weight: float = 1.0,
        overwrite_source: bool = False,
    ) -> torch.Tensor:
        """Return one packet per shard, concatenated. The values have `weight` in the mean.

        With `overwrite_source`, the shards are overwritten with exactly the values that receivers
        will decode.
        """
        nonempty_shards = tuple(shard for shard in shards if shard.tiles)
        with self._stage_timer.time_stage("encode"):
            groups = [
                nonempty_shards[batch_slice]
                for batch_slice in split_by_size(
                    [shard.size for shard in nonempty_shards], self._max_batch_values
                )
            ]
            parts = [
                self._encode_group(self._get_tile_group(batch), tensors, weight, overwrite_source)
                for batch in groups
            ]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([torch.empty(0, dtype=torch.uint8, device=self.encoder.device), *parts])

    def decode(
        self,
        shards: Sequence[Shard],
        senders: Sequence[int],
        packets: torch.Tensor,
        tensors: Tensors,
        target_scale: float = 0.0,
    ) -> None:
        """Set each shard to `target_scale` times its current values, plus its decoded packet."""
        pairs = [(shard, rank) for shard, rank in zip(shards, senders, strict=True) if shard.tiles]
        if pairs:
            nonempty_shards, ranks = zip(*pairs, strict=True)
            group = self._get_tile_group(nonempty_shards)
            self._decode_group(group, group, ranks, packets, tensors, target_scale, (1.0,))

    def decode_weighted_sum(
        self,
        shard: Shard,
        weights: dict[int, float],
        packets: torch.Tensor,
        tensors: Tensors,
        target_scale: float,
    ) -> None:
        """Set `shard` to `target_scale` times its values, plus the weighted sum of `packets`."""
        if shard.tiles and weights:
            copies = self._get_tile_group((shard,) * len(weights))
            target = self._get_tile_group((shard,))
            self._decode_group(
                copies, target, [*weights], packets, tensors, target_scale, (*weights.values(),)
            )

    def _encode_group(
        self, group: TileGroup, tensors: Tensors, weight: float, overwrite_source: bool
    ) -> torch.Tensor:
        source = group.get_offsets(tensors)
        key = group.shards[0].key
        residuals = self.residuals
        rate_memory = RateHistory(self._record.rate_biases.get(key))
        feedback_context = residuals.open_feedback(group, weight) if residuals else nullcontext()
        with feedback_context as feedback:
            try:
                packets, analysis = self.encoder.encode(
                    group.batch, source, feedback, rate_memory, overwrite_source
                )
            except Exception as error:
                if isinstance(self.encoder.codec, QuantCodec):
                    raise
                # Receivers expect a packet of this size, and every codec can read quant's.
                self._record.count_fallback(error)
                quant = select_codec("auto", "quant", self.encoder.device, bits=None)
                fallback_encoder = replace(self.encoder, codec=quant)
                packets, analysis = fallback_encoder.encode(
                    group.batch, source, feedback, None, overwrite_source
                )
        if rate_memory.bias is not None:
            self._record.rate_biases[key] = rate_memory.bias
        # Weights always start from zero rate bias, so that equal weights give equal packets.
        update_rate_bias = self._is_gradients and not self.waits_for_host
        self._record.add_sent_packets(
            group, analysis, weight if self._is_gradients else None, update_rate_bias
        )
        return packets

    def _decode_group(
        self,
        packet_group: TileGroup,
        target: TileGroup,
        senders: Sequence[int],
        packets: torch.Tensor,
        tensors: Tensors,
        target_scale: float,
        weights: tuple[float, ...],
    ) -> None:
        codec = self.encoder.codec
        offsets = target.get_offsets(tensors)
        try:
            with self._stage_timer.time_stage("decode"):
                checksum_errors = encoder_module.decode_packets(
                    codec,
                    packet_group.batch,
                    packets,
                    offsets,
                    target_scale,
                    self._get_weight_tensor(weights),
                )
        except PacketError as error:
            raise PacketError(f"From rank {' or '.join(map(str, senders))}: {error}") from error
        self._record.add_received_packets(packet_group, senders, checksum_errors)
