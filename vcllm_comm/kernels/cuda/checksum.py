"""The checksum of a packet's words."""

import torch
import triton.language as tl

from .. import columns
from ..batch import Batch
from .jit import Block, c, count_blocks, jit_kernel, rules

_WORDS = tl.constexpr(4096)


def add_checksums(
    batch: Batch, packets: torch.Tensor, checksum_errors: torch.Tensor | None
) -> None:
    """Adds each packet's checksum to its `checksum_errors` row, or if None, to its first word."""
    words = packets.view(torch.int32)
    chunk_count = count_blocks(max(batch.sizes) // 4, _WORDS)
    out, stride = (
        (words, 0) if checksum_errors is None else (checksum_errors, columns.CHECKSUM_ERROR_COLUMNS)
    )
    _add_checksums(batch.packet_count * chunk_count, batch.packets, words, out, stride, chunk_count)


@jit_kernel(unaligned=("words", "sums"))
def _add_checksums(
    packets: Block, words: Block, sums: Block, stride: int, chunk_count: int
) -> None:
    packet, chunk = tl.program_id(0) // chunk_count, tl.program_id(0) % chunk_count
    first = tl.load(packets + packet * c.PACKET_COLUMNS + c.FIRST_WORD)
    count = tl.load(packets + (packet + 1) * c.PACKET_COLUMNS + c.FIRST_WORD) - first
    index = chunk * _WORDS + tl.arange(0, _WORDS)
    word = tl.load(words + first + index, mask=(index > 0) & (index < count), other=0)
    total = tl.sum(rules.compute_checksum_term(word.to(tl.int64), index.to(tl.int64))).to(tl.int32)
    out = sums + tl.where(stride == 0, first, packet * stride)
    tl.atomic_add(
        out + c.CHECKSUM, total + tl.where(chunk == 0, rules.CHECKSUM_SEED, 0), sem="relaxed"
    )
