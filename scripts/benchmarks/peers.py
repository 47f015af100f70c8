"""Other compressors, as DDP hooks.

Each rank sends its packet directly to every other. At two ranks that costs the same bytes as a
reduce-scatter and an all-gather, and encodes only once, which favours these peers.
"""

import math
import struct
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from vcllm_comm.codec.engines.video import frames
from vcllm_comm.codec.engines.video.software import SoftwareEngine
from vcllm_comm.codec.format import fields
from vcllm_comm.codec.tiling import MIN_COMPRESSED_VALUES
from vcllm_comm.network import connect, control

_GROUP_SIZE = 128
_PAPER_BITS = 2


class Compressor(Protocol):
    def encode(self, tensors: Sequence[torch.Tensor]) -> bytes: ...

    def decode(self, data: bytes, sizes: Sequence[int]) -> torch.Tensor:
        """Return the decoded values of all the tensors, concatenated."""


class PeerHook:
    """A DDP hook's state. It needs a single bucket, and sends small tensors uncompressed."""

    def __init__(self, model: nn.Module, compressor: Compressor, error_feedback: bool) -> None:
        self._compressor = compressor
        self._transport = connect.create_transport(None, torch.device("cpu"))
        self._large = [p for p in model.parameters() if p.numel() >= MIN_COMPRESSED_VALUES]
        self._small = [p for p in model.parameters() if p.numel() < MIN_COMPRESSED_VALUES]
        self._residuals = [torch.zeros_like(p) for p in self._large] if error_feedback else []

    def reduce_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        transport = self._transport
        bucket.buffer().div_(transport.world_size)
        gradients = dict(zip(bucket.parameters(), bucket.gradients(), strict=True))
        large = [gradients[parameter] for parameter in self._large]
        small = [gradients[parameter] for parameter in self._small]

        uncompressed = torch.cat([gradient.view(-1) for gradient in small])
        transport.start_all_reduce(uncompressed)()
        inputs = large
        if self._residuals:
            inputs = [g + residual for g, residual in zip(large, self._residuals, strict=True)]
        packets = control.all_gather_bytes(
            transport, self._compressor.encode(inputs), max_bytes=1 << 32
        )
        sizes = [gradient.numel() for gradient in large]
        decoded = [self._compressor.decode(data, sizes) for data in packets]
        if self._residuals:
            local_values = decoded[transport.rank].split(sizes)
            for residual, gradient, sent in zip(self._residuals, large, local_values, strict=True):
                residual.add_(gradient).sub_(sent.view_as(residual))
        copy_from_vector(large, sum(decoded[1:], decoded[0]))
        copy_from_vector(small, uncompressed)

        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future


class SignCompressor:
    """Sends each value's sign, and the mean magnitude of each group of 128."""

    def encode(self, tensors: Sequence[torch.Tensor]) -> bytes:
        groups = _split_groups(tensors)
        return _encode_scales(groups.abs().mean(1)) + np.packbits(groups.numpy() > 0).tobytes()

    def decode(self, data: bytes, sizes: Sequence[int]) -> torch.Tensor:
        scales, payload = _split_scales(data, sizes)
        signs = (
            torch.from_numpy(np.unpackbits(payload)).view(-1, _GROUP_SIZE).float().mul_(2).sub_(1)
        )
        return signs.mul_(scales).view(-1)[: sum(sizes)]


class Int4Compressor:
    """Rounds to the nearest of 15 levels, scaled to the largest of each group of 128."""

    def encode(self, tensors: Sequence[torch.Tensor]) -> bytes:
        groups = _split_groups(tensors)
        steps = (groups.abs().amax(1) / 7).bfloat16().float()
        levels = (groups / steps[:, None].clamp(min=1e-37)).round_().clamp_(-7, 7).add_(7)
        first, second = levels.to(torch.uint8).view(2, -1)
        return _encode_scales(steps) + (first << 4 | second).numpy().tobytes()

    def decode(self, data: bytes, sizes: Sequence[int]) -> torch.Tensor:
        steps, payload = _split_scales(data, sizes)
        levels = torch.from_numpy(np.concatenate([payload >> 4, payload & 15])).view(
            -1, _GROUP_SIZE
        )
        return levels.float().sub_(7).mul_(steps).view(-1)[: sum(sizes)]


class PaperCompressor:
    """Rounds to 8 bits by each tensor's peak, then encodes intra HEVC with rate control on QP."""

    def __init__(self) -> None:
        self._engine = SoftwareEngine("hevc", torch.device("cpu"))
        self._qp = 20.0

    def encode(self, tensors: Sequence[torch.Tensor]) -> bytes:
        steps = [max(tensor.abs().max().item() / 127, 1e-37) for tensor in tensors]
        levels = torch.cat([(t / s).round().view(-1) for t, s in zip(tensors, steps, strict=True)])
        samples = frames.pack_frames(levels.to(torch.int8), self._engine.frame_shape)
        pictures = self._engine.encode(samples, round(self._qp))
        data = struct.pack(f"{len(steps)}f", *steps) + b"".join(map(fields.encode_blob, pictures))
        # Raising QP by 6 saves about one bit per value.
        self._qp = min(51, max(0, self._qp + 3 * (8 * len(data) / len(levels) - _PAPER_BITS)))
        return data

    def decode(self, data: bytes, sizes: Sequence[int]) -> torch.Tensor:
        reader, shape = fields.Reader(memoryview(data)), self._engine.frame_shape
        steps = [reader.read_real() for _ in sizes]
        pictures = [reader.read_blob() for _ in range(frames.count_frames(sum(sizes), shape))]
        samples = self._engine.decode(pictures, shape)
        values = frames.unpack_frames(samples, sum(sizes)).float()
        for part, step in zip(values.split(list(sizes)), steps, strict=True):
            part.mul_(step)
        return values


def copy_from_vector(tensors: Sequence[torch.Tensor], values: torch.Tensor) -> None:
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))


def _split_groups(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    padding = torch.zeros(-sum(tensor.numel() for tensor in tensors) % _GROUP_SIZE)
    return torch.cat([*(tensor.view(-1) for tensor in tensors), padding]).view(-1, _GROUP_SIZE)


def _encode_scales(scales: torch.Tensor) -> bytes:
    return scales.bfloat16().view(torch.uint8).numpy().tobytes()


def _split_scales(data: bytes, sizes: Sequence[int]) -> tuple[torch.Tensor, np.ndarray]:
    length = 2 * math.ceil(sum(sizes) / _GROUP_SIZE)
    scales = torch.frombuffer(bytearray(data[:length]), dtype=torch.bfloat16)
    return scales.float()[:, None], np.frombuffer(data, np.uint8, offset=length)
