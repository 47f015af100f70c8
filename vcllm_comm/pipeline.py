"""A pipeline stage that compresses activations forward and their gradients backward."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

from .codec.fixed_size import SlotCoder
from .compat import private
from .config import Config
from .errors import PacketError
from .network import connect
from .network.validation import validate_on_all_ranks
from .stats import Counters, Stats

__all__ = ["CompressedStage"]

_FORWARD, _BACKWARD = "activations", "gradients"


class CompressedStage(PipelineStage):
    """A PipelineStage that compresses the activations and gradients that it sends.

    The constructor communicates, so all ranks must build their stages together. A schedule that
    runs no backward pass, as in evaluation and generation, sends uncompressed tensors.

    Args:
        *args: PipelineStage's positional arguments: the submodule, its stage index, the number of
            stages and the device.
        bits: Bits per activation value, from 0.5 to 8.
        gradient_bits: Bits per value of the activations' gradients. By default, `bits`.
        codec: `hevc`, `h264`, `quant` or `auto`, as in `Config`.
        backend: What runs the codec: `nvenc`, `software` or `auto`, as in `Config`.
        **kwargs: PipelineStage's keyword arguments, such as `group`.
    """

    def __init__(
        self,
        *args: Any,
        bits: float = 4.0,
        gradient_bits: float | None = None,
        codec: str = "auto",
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        private.require_names("pipelines")
        super().__init__(*args, **kwargs)
        device = torch.empty(0, device=self.device).device
        with validate_on_all_ranks(connect.create_transport(self.group, device)) as shared_settings:
            forward_config = Config(bits=bits, codec=codec, backend=backend)
            backward_config = (
                forward_config
                if gradient_bits is None
                else replace(forward_config, bits=gradient_bits)
            )
            self._coders = {
                _FORWARD: SlotCoder(forward_config, device),
                _BACKWARD: SlotCoder(backward_config, device),
            }
            shared_settings.update(bits=forward_config.bits, gradient_bits=backward_config.bits)
        self._counters = Counters()
        self._is_uncompressed = False
        self._pending_receives: defaultdict[
            tuple[str, int], list[tuple[torch.Tensor, torch.Tensor]]
        ]
        self._pending_receives = defaultdict(list)

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Turn compression off inside the block. Enter it on every stage, around whole steps."""
        was_uncompressed = self._is_uncompressed
        self._is_uncompressed = True
        try:
            yield
        finally:
            self._is_uncompressed = was_uncompressed

    def stats(self) -> Stats:
        """Return this stage's statistics. A step is one micro-batch's forward pass."""
        return self._counters.to_stats(
            engine=self._coders[_FORWARD].engine_name,
            relative_error=max(coder.compute_relative_error() for coder in self._coders.values()),
        )

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._encode_send_ops(_FORWARD, super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._encode_send_ops(_BACKWARD, super().get_bwd_send_ops(bwd_chunk_id))

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._redirect_recv_ops(
            _FORWARD, fwd_chunk_id, super().get_fwd_recv_ops(fwd_chunk_id)
        )

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._redirect_recv_ops(
            _BACKWARD, bwd_chunk_id, super().get_bwd_recv_ops(bwd_chunk_id)
        )

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._counters.add(steps=1, compressed_steps=self._is_compressing)
        self._decode_received(_FORWARD, fwd_chunk_id)
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode_received(_BACKWARD, bwd_chunk_id)
        return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    @property
    def _is_compressing(self) -> bool:
        return self.has_backward and not self._is_uncompressed

    def _encode_send_ops(self, direction: str, ops: Sequence[dist.P2POp]) -> list[dist.P2POp]:
        for index, op in enumerate(ops):
            self._counters.add(uncompressed_bytes=op.tensor.nbytes)
            if size := self._get_slot_bytes(direction, op.tensor):
                self._counters.add(packet_bytes=size, values_encoded=op.tensor.numel())
                with self._counters.time_stage("encode"):
                    op.tensor = self._coders[direction].encode(op.tensor, rate_key=index)
            self._counters.add(bytes_sent=op.tensor.nbytes)
        return list(ops)

    def _redirect_recv_ops(
        self, direction: str, chunk_id: int, ops: Sequence[dist.P2POp]
    ) -> list[dist.P2POp]:
        self._pending_receives.pop((direction, chunk_id), None)
        for op in ops:
            if size := self._get_slot_bytes(direction, op.tensor):
                slot = torch.zeros(size, dtype=torch.uint8, device=op.tensor.device)
                self._pending_receives[direction, chunk_id].append((slot, op.tensor))
                op.tensor = slot
            self._counters.add(bytes_received=op.tensor.nbytes)
        return list(ops)

    def _get_slot_bytes(self, direction: str, tensor: torch.Tensor) -> int:
        return self._coders[direction].compute_slot_bytes(tensor) if self._is_compressing else 0

    def _decode_received(self, direction: str, chunk_id: int) -> None:
        for slot, buffer in self._pending_receives.pop((direction, chunk_id), ()):
            try:
                with self._counters.time_stage("decode"):
                    buffer.detach().copy_(self._coders[direction].decode(slot, like=buffer))
            except PacketError as error:
                raise PacketError(
                    f"Stage {self.stage_index} cannot read the {direction} of micro-batch "
                    f"{chunk_id}. {error} Check the link, and that all stages or none are inside "
                    "exact()."
                ) from error
