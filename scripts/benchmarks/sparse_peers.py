"""SparseLoCo (arXiv 2508.15706) and DeMo (arXiv 2411.19870), from their published recipes.

Indices are Elias-Fano encoded, which is shorter than the papers' plain indices, and each rank
sends its packet directly to every other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from vcllm_comm.network import connect

_CHUNK_SIDE = 64
_BIN_COUNT = 4


class SparseLoCo:
    """Hooks an inner optimizer. The residual, decayed by `beta`, acts as outer momentum."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        period: int,
        top_k: int,
        outer_lr: float,
        beta: float,
        over_senders: bool,
    ) -> None:
        self._weights = [p.data for group in optimizer.param_groups for p in group["params"]]
        self._global_weights = [weight.clone() for weight in self._weights]
        self._residuals = [torch.zeros_like(_to_chunks(weight)) for weight in self._weights]
        self._reducer = _SparseReducer(self._residuals, over_senders)
        self._period = period
        self._top_k = top_k
        self._outer_lr = outer_lr
        self._beta = beta
        self._step_count = 0
        optimizer.register_step_post_hook(lambda *_: self._record_step())

    def _record_step(self) -> None:
        self._step_count += 1
        if self._step_count % self._period:
            return
        indices, bins, centres = [], [], []
        for weight, global_weight, residual in zip(
            self._weights, self._global_weights, self._residuals, strict=True
        ):
            residual.mul_(self._beta).add_(_to_chunks(global_weight - weight))
            indices.append(_find_top_k(residual, self._top_k))
            tensor_bins, tensor_centres = _quantize_to_bins(residual.view(-1)[indices[-1]])
            residual.view(-1)[indices[-1]] -= tensor_centres[tensor_bins]
            bins.append(tensor_bins)
            centres.append(tensor_centres)
        offsets = torch.cat([torch.full_like(part, _BIN_COUNT * i) for i, part in enumerate(bins)])
        table = torch.cat(centres).numpy().view(np.uint8)

        def decode_values(data: np.ndarray) -> torch.Tensor:
            sender_table = torch.from_numpy(data[: len(table)].copy().view(np.float32))
            return sender_table[offsets + _unpack_bits(data[len(table) :], len(offsets), 2)]

        means = self._reducer.compute_mean(
            indices, np.append(table, _pack_bits(torch.cat(bins), 2)), decode_values
        )
        for weight, global_weight, mean in zip(
            self._weights, self._global_weights, means, strict=True
        ):
            weight.copy_(global_weight.sub_(_from_chunks(mean, weight.shape), alpha=self._outer_lr))


class DeMo(torch.optim.Optimizer):
    """Sends the largest DCT coefficients of its momentum, and steps by the sign of their mean."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, top_k: int, beta: float):
        super().__init__(parameters, {"lr": lr})
        self._parameters = self.param_groups[0]["params"]
        # The transform is linear, so the momentum can stay transformed.
        self._momenta = [torch.zeros_like(_to_chunks(p.data)) for p in self._parameters]
        self._reducer = _SparseReducer(self._momenta, over_senders=True)
        self._top_k = top_k
        self._beta = beta

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr = self.param_groups[0]["lr"]
        indices, values = [], []
        for parameter, momentum in zip(self._parameters, self._momenta, strict=True):
            left, right = map(_create_dct_matrix, momentum.shape[1:])
            momentum.mul_(self._beta).add_(left @ _to_chunks(parameter.grad) @ right.T, alpha=lr)
            indices.append(_find_top_k(momentum, self._top_k))
            values.append(momentum.view(-1)[indices[-1]].bfloat16())
            momentum.view(-1)[indices[-1]] -= values[-1]

        def decode_values(data: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(data.copy()).view(torch.bfloat16).float()

        means = self._reducer.compute_mean(
            indices, torch.cat(values).view(torch.uint8).numpy(), decode_values
        )
        for parameter, mean in zip(self._parameters, means, strict=True):
            left, right = map(_create_dct_matrix, mean.shape[1:])
            parameter.sub_(_from_chunks(left.T @ mean @ right, parameter.shape).sign(), alpha=lr)


class _SparseReducer:
    def __init__(self, tensors: Sequence[torch.Tensor], over_senders: bool) -> None:
        self._transport = connect.create_transport(None, torch.device("cpu"))
        self._shapes = [tensor.shape for tensor in tensors]
        self._sizes = [tensor.numel() for tensor in tensors]
        self._starts = np.cumsum([0, *self._sizes]).tolist()
        self._over_senders = over_senders

    def compute_mean(
        self,
        indices: Sequence[torch.Tensor],
        values: np.ndarray,
        decode_values: Callable[[np.ndarray], torch.Tensor],
    ) -> list[torch.Tensor]:
        """Return the mean of the ranks' sparse `values`, as dense tensors.

        Every rank must pass the same number of `indices`, in ascending order. With `over_senders`,
        each sum is divided by the number of ranks that sent its index, instead of by all ranks.
        """
        transport = self._transport
        total = self._starts[-1]
        flat = torch.cat([part + start for part, start in zip(indices, self._starts, strict=False)])
        packet = torch.from_numpy(np.append(values, encode_indices(flat, total)))
        sizes = {r: len(packet) for r in range(transport.world_size) if r != transport.rank}
        received = transport.start_all_to_all(packet.repeat(len(sizes)), sizes, sizes)()
        packets = list(received.split(len(packet)))
        packets.insert(transport.rank, packet)
        sums, sender_counts = torch.zeros(2, total)
        for data in map(torch.Tensor.numpy, packets):
            sender_indices = decode_indices(data[len(values) :], len(flat), total)
            sums[sender_indices] += decode_values(data[: len(values)])
            sender_counts[sender_indices] += 1
        sums /= sender_counts.clamp_(min=1) if self._over_senders else len(packets)
        return [*map(torch.Tensor.view, sums.split(self._sizes), self._shapes)]


def encode_indices(indices: torch.Tensor, total: int) -> np.ndarray:
    """Elias-Fano encode `indices`: the low bits in binary, and the high bits in unary."""
    width = _count_low_bits(len(indices), total)
    high_bits = np.zeros(len(indices) + (total >> width), np.uint8)
    high_bits[(indices.numpy() >> width) + np.arange(len(indices))] = 1
    return np.append(_pack_bits(indices, width), np.packbits(high_bits))


def decode_indices(data: np.ndarray, count: int, total: int) -> torch.Tensor:
    width = _count_low_bits(count, total)
    high = np.flatnonzero(np.unpackbits(data[math.ceil(count * width / 8) :])) - np.arange(count)
    return torch.from_numpy(high << width) + _unpack_bits(data, count, width)


def _count_low_bits(count: int, total: int) -> int:
    return max(1, int(math.log2(total / count)))


def _pack_bits(numbers: torch.Tensor, width: int) -> np.ndarray:
    return np.packbits(numbers.numpy()[:, None] >> np.arange(width) & 1)


def _unpack_bits(data: np.ndarray, count: int, width: int) -> torch.Tensor:
    bits = np.unpackbits(data, count=count * width).reshape(count, width)
    return torch.from_numpy(bits @ (1 << np.arange(width)))


def _quantize_to_bins(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each value's bin, of four that span six standard deviations, and each bin's mean."""
    width = (6 / _BIN_COUNT * values.std(correction=0)).clamp(min=1e-30)
    scaled = (values - values.mean()) / width + _BIN_COUNT / 2
    bins = scaled.floor().clamp(0, _BIN_COUNT - 1).long()
    sums = torch.zeros(_BIN_COUNT).index_add_(0, bins, values)
    return bins, sums / bins.bincount(minlength=_BIN_COUNT).clamp(min=1)


def _find_top_k(chunks: torch.Tensor, top_k: int) -> torch.Tensor:
    """Return the sorted flat indices of each chunk's `top_k` largest magnitudes."""
    size = chunks[0].numel()
    indices = chunks.flatten(1).abs().topk(min(top_k, size), sorted=False).indices.sort().values
    return (indices + size * torch.arange(len(chunks))[:, None]).view(-1)


def _compute_grid(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Return the chunk count and chunk length along the rows, then along the columns."""
    sides = math.prod(shape[:-1]), shape[-1]
    height, width = (max(d for d in range(1, _CHUNK_SIDE + 1) if side % d == 0) for side in sides)
    return sides[0] // height, height, sides[1] // width, width


def _to_chunks(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(_compute_grid(tensor.shape)).transpose(1, 2).contiguous().flatten(0, 1)


def _from_chunks(chunks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    row_chunks, height, column_chunks, width = _compute_grid(shape)
    return chunks.view(row_chunks, column_chunks, height, width).transpose(1, 2).reshape(shape)


@cache
def _create_dct_matrix(side: int) -> torch.Tensor:
    """Return the orthonormal DCT-II matrix."""
    indices = torch.arange(side)
    basis = torch.cos(math.pi / side * indices[:, None] * (indices + 0.5))
    return basis / basis.norm(dim=1, keepdim=True)
