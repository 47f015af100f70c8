"""Packs bfloat16 values as blocks of 4-bit levels. `rules.compute_nibble_step` has the format."""

import torch
import triton.language as tl

from .. import columns
from .jit import Block, c, count_blocks, float_from_bits, float_to_bits, jit_kernel, rules

_BLOCKS = tl.constexpr(128)
_RUN_LENGTH = tl.constexpr(columns.NIBBLE_BLOCK // 4)


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    block_count = len(values) // columns.NIBBLE_BLOCK
    words = values.new_empty(block_count * columns.NIBBLE_WORDS, dtype=torch.int16)
    _pack_nibbles(count_blocks(block_count, _BLOCKS), values.view(torch.int16), words, block_count)
    return words


def unpack_nibbles(words: torch.Tensor) -> torch.Tensor:
    block_count = len(words) // columns.NIBBLE_WORDS
    values = words.new_empty(block_count * columns.NIBBLE_BLOCK, dtype=torch.bfloat16)
    _unpack_nibbles(
        count_blocks(block_count, _BLOCKS), words, values.view(torch.int16), block_count
    )
    return values


@jit_kernel(unaligned=("words",))
def _pack_nibbles(halves: Block, words: Block, block_count: int) -> None:
    block = tl.program_id(0) * _BLOCKS + tl.arange(0, _BLOCKS)
    k, j = tl.arange(0, 4)[None, :, None], tl.arange(0, _RUN_LENGTH)
    offsets = block[:, None, None] * c.NIBBLE_BLOCK + k * _RUN_LENGTH + j[None, None, :]
    block_halves = tl.load(halves + offsets, mask=block[:, None, None] < block_count, other=0).to(
        tl.int32
    )
    step = rules.compute_nibble_step(
        float_from_bits(tl.max(tl.max(block_halves & 0x7FFF, 2), 1) << 16)
    )
    inverse = tl.where(step > 0, 1.0 / float_from_bits(step << 16), 0.0)
    nibbles = rules.to_nibble(float_from_bits(block_halves << 16) * inverse[:, None, None])
    out, packed = words + block * c.NIBBLE_WORDS, tl.sum(nibbles << (4 * k), 1)
    tl.store(out[:, None] + j[None, :], packed.to(tl.int16), mask=block[:, None] < block_count)
    tl.store(out + _RUN_LENGTH, step.to(tl.int16), mask=block < block_count)


@jit_kernel(unaligned=("words",))
def _unpack_nibbles(words: Block, halves: Block, block_count: int) -> None:
    block = (tl.program_id(0) * _BLOCKS + tl.arange(0, _BLOCKS))[:, None]
    index, block_words = tl.arange(0, c.NIBBLE_BLOCK)[None, :], words + block * c.NIBBLE_WORDS
    step = tl.load(block_words + _RUN_LENGTH, mask=block < block_count, other=0).to(tl.int32)
    packed = tl.load(block_words + index % _RUN_LENGTH, mask=block < block_count, other=0).to(
        tl.int32
    )
    levels = (((packed >> (4 * (index // _RUN_LENGTH))) & 15) - 8).to(tl.float32)
    values = float_to_bits(levels * float_from_bits(step << 16)) >> 16
    tl.store(halves + block * c.NIBBLE_BLOCK + index, values.to(tl.int16), mask=block < block_count)
