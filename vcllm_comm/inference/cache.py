"""A key-value cache for transformers that keeps older tokens compressed."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache as cache_results
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from transformers.cache_utils import Cache, DynamicLayer

from ..codec.encoder import CENTRED, EVEN
from ..codec.format.packet import append_checksum
from ..codec.tensor import open_encoder
from ..config import Config, parse_boolean, parse_integer
from ..errors import ConfigError, StateError
from .cache_blocks import CacheDecoder, KeyValuePair, LayerBlocks
from .compressed_tensor import CompressedTensor, compress_batch

_FORMAT_VERSION = 1


class _CompressedLayer(DynamicLayer):
    """`keys` and `values` hold only the uncompressed tokens.

    Each sequence has separate packets, so that beams can be reordered without re-encoding.
    """

    def __init__(self, state: "_CacheState") -> None:
        super().__init__()
        self._state = state
        self._index = len(state.blocks)
        state.blocks.append(LayerBlocks())

    @property
    def blocks(self) -> list[list[KeyValuePair]]:
        """The compressed tokens, indexed as `blocks[block][sequence]`, oldest block first."""
        return self._state.blocks[self._index].pairs

    @blocks.setter
    def blocks(self, pairs: list[list[KeyValuePair]]) -> None:
        self._state.blocks[self._index] = LayerBlocks(pairs, self.device if pairs else None)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.keys, self.values = key_states[..., :0, :].clone(), value_states[..., :0, :].clone()
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append tokens, and return all keys and values. This call's tokens return uncompressed."""
        super().update(key_states, value_states)
        all_states = self._decode_all_states()
        block_tokens = self._state.block_tokens
        if block_count := max(0, self.keys.shape[-2] - self._state.exact_tokens) // block_tokens:
            self.blocks = [*self.blocks, *self._compress_blocks(block_count)]
            self.keys, self.values = (
                states[..., block_count * block_tokens :, :].clone()
                for states in self._uncompressed_states
            )
        return all_states

    def get_seq_length(self) -> int:
        return len(self.blocks) * self._state.block_tokens + super().get_seq_length()

    def reset(self) -> None:
        super().reset()
        self.blocks = []
        self.is_initialized = False
        self._state.decoder.clear()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove must be negative or 0, not {tokens_to_remove}.")
        excess_tokens = -tokens_to_remove - self.keys.shape[-2] if self.blocks else 0
        if excess_tokens > 0:
            block_tokens = self._state.block_tokens
            block_count = max(0, len(self.blocks) - math.ceil(excess_tokens / block_tokens))
            self.keys, self.values = (
                states[..., block_count * block_tokens :, :].clone()
                for states in self._decode_all_states()
            )
            self.blocks = self.blocks[:block_count]
            if not block_count:
                self._state.decoder.clear()
        super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.is_initialized:
            rows = torch.arange(len(self.keys))[torch.as_tensor(indices).cpu()].tolist()
            if rows != [*range(len(self.keys))]:
                self.blocks = [[block[row] for row in rows] for block in self.blocks]
            self.keys, self.values = (states[rows] for states in self._uncompressed_states)

    @property
    def _uncompressed_states(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys, self.values

    def _compress_blocks(self, block_count: int) -> list[list[KeyValuePair]]:
        """Encode the oldest `block_count` blocks of uncompressed tokens, batching the sequences."""
        block_tokens = self._state.block_tokens
        sequence_count = len(self.keys)
        key_value_packets = []
        # A key's errors are summed in its dot product with the query, so keys get uniform noise.
        for states, noise in zip(self._uncompressed_states, (EVEN, CENTRED), strict=True):
            blocks = (
                states[..., : block_count * block_tokens, :]
                .unflatten(2, (block_count, block_tokens))
                .permute(2, 0, 3, 1, 4)
            )
            encoder = open_encoder(self._state.config, self.device, noise)
            key_value_packets.append(
                compress_batch(encoder, blocks.flatten(0, 1), self._state.offload)
            )
        pairs = [*zip(*key_value_packets, strict=True)]
        return [
            pairs[start : start + sequence_count] for start in range(0, len(pairs), sequence_count)
        ]

    def _decode_all_states(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.blocks:
            return self._uncompressed_states
        keys, values = self._state.decoder.decode_layer(self._state.blocks, self._index)
        return (
            torch.cat([keys.transpose(1, 2), self.keys], dim=-2),
            torch.cat([values.transpose(1, 2), self.values], dim=-2),
        )


@dataclass
class _CacheState:
    """The settings and state that all layers of one cache share."""

    config: Config
    exact_tokens: int
    block_tokens: int
    offload: bool
    decoder: CacheDecoder
    blocks: list[LayerBlocks] = field(default_factory=list)
    """Each layer's compressed tokens."""


class CompressedCache(Cache):
    """A compressed key-value cache. Pass it as `cache` to a decoder-only model or its `generate`.

    Args:
        bits: Bits per compressed value, from 0.5 to 8.
        exact_tokens: How many of the newest tokens stay uncompressed.
        block_tokens: How many older tokens are compressed at a time. At least 32.
        codec: As in `Config`.
        backend: As in `Config`.
        offload: Whether to store compressed tokens in host memory, and upload them in each call.
    """

    def __init__(
        self,
        bits: float = 3.0,
        *,
        exact_tokens: int = 64,
        block_tokens: int = 128,
        codec: str = "quant",
        backend: str = "auto",
        offload: bool = False,
    ) -> None:
        config = Config(bits=bits, codec=codec, backend=backend)
        exact_token_count = parse_integer("exact_tokens", exact_tokens)
        block_token_count = parse_integer("block_tokens", block_tokens)
        if block_token_count < 32:
            raise ConfigError(
                f"block_tokens must be at least 32 to save memory, not {block_token_count}."
            )
        offload = parse_boolean("offload", offload)
        state = _CacheState(
            config, exact_token_count, block_token_count, offload, CacheDecoder(offload)
        )
        super().__init__(layer_class_to_replicate=partial(_CompressedLayer, state))
        self._settings: dict[str, Any] = {"bits": config.bits, "codec": config.codec}
        self._settings |= {"exact_tokens": exact_token_count, "block_tokens": block_token_count}

    def memory(self) -> dict[str, int]:
        """Return byte counts: `compressed` tokens, the same `as_fp16`, and uncompressed `exact`."""
        totals = dict.fromkeys(("compressed", "as_fp16", "exact"), 0)
        for layer in self.layers:
            if layer.is_initialized:
                packets = {packet for block in layer.blocks for pair in block for packet in pair}
                token_count = len(layer.blocks) * self._settings["block_tokens"]
                totals["compressed"] += sum(packet.nbytes for packet in packets)
                for states in (layer.keys, layer.values):
                    sequence_count, head_count, _, channel_count = states.shape
                    totals["as_fp16"] += (
                        2 * sequence_count * head_count * token_count * channel_count
                    )
                    totals["exact"] += states.nbytes
        return totals

    def to_bytes(self) -> bytes:
        """Serialise the cache as docs/formats.md specifies, without re-encoding it."""
        layers = [
            _serialize_layer(layer) if layer.is_initialized else None for layer in self.layers
        ]
        buffer = io.BytesIO()
        torch.save(
            {"format": _FORMAT_VERSION, "settings": self._settings, "layers": layers}, buffer
        )
        return append_checksum(buffer.getvalue())

    @classmethod
    def from_bytes(
        cls, data: bytes, device: torch.device | str = "cpu", *, offload: bool = False
    ) -> Self:
        """Load the output of `to_bytes`. Raise StateError if `data` is invalid or corrupt."""
        saved = _deserialize_cache(bytes(data))
        cache = cls(**saved["settings"], offload=offload)
        for saved_layer in saved["layers"]:
            layer = cache.layer_class_to_replicate()
            cache.layers.append(layer)
            if saved_layer is not None:
                keys, values = saved_layer["keys"].to(device), saved_layer["values"].to(device)
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
                # Memoise the parsing, so that beams with identical packets share one object.
                parse_packet = cache_results(CompressedTensor.from_bytes)
                layer.blocks = [
                    [
                        (parse_packet(k.numpy().tobytes()), parse_packet(v.numpy().tobytes()))
                        for k, v in block
                    ]
                    for block in saved_layer["blocks"]
                ]
        return cache

    def send(self, dst: int, group: dist.ProcessGroup | None = None) -> None:
        """Send the cache to global rank `dst`, which calls `receive`."""
        dist.send_object_list([self.to_bytes()], dst, group)

    @classmethod
    def receive(
        cls,
        src: int,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
        *,
        offload: bool = False,
    ) -> Self:
        received = [b""]
        dist.recv_object_list(received, src, group)
        return cls.from_bytes(received[0], device, offload=offload)


def _serialize_layer(layer: _CompressedLayer) -> dict[str, Any]:
    def as_tensor(packet: CompressedTensor) -> torch.Tensor:
        return torch.frombuffer(bytearray(packet.to_bytes()), dtype=torch.uint8)

    return {
        "keys": layer.keys.detach().to("cpu", copy=True),
        "values": layer.values.detach().to("cpu", copy=True),
        "blocks": [[[*map(as_tensor, pair)] for pair in block] for block in layer.blocks],
    }


def _deserialize_cache(data: bytes) -> Mapping[str, Any]:
    if not data.startswith(b"PK") or append_checksum(data[:-4]) != data:
        raise StateError("data is not a saved cache, or is truncated or corrupt.")
    saved = torch.load(io.BytesIO(data[:-4]), weights_only=True)
    if saved["format"] != _FORMAT_VERSION:
        raise StateError(
            f"The cache has format {saved['format']}, and this vcllm-comm reads {_FORMAT_VERSION}. "
            "Upgrade it."
        )
    return saved
