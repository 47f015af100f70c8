"""Packs bfloat16 values as blocks of 4-bit levels. `rules.compute_nibble_step` has the format."""

import torch
from numpy import float32, int32
from numpy import ndarray as Array

from .. import columns as c
from .jit import float_from_bits, float_to_bits, get_pointer, jit_kernel, rules


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    block_count = len(values) // c.NIBBLE_BLOCK
    words = torch.empty(block_count * c.NIBBLE_WORDS, dtype=torch.int16)
    _pack_nibbles(values.view(torch.int16).numpy(), words.numpy(), block_count)
    return words


def unpack_nibbles(words: torch.Tensor) -> torch.Tensor:
    block_count = len(words) // c.NIBBLE_WORDS
    values = torch.empty(block_count * c.NIBBLE_BLOCK, dtype=torch.bfloat16)
    _unpack_nibbles(words.numpy(), values.view(torch.int16).numpy(), block_count)
    return values


@jit_kernel
def _pack_nibbles(halves: Array, words: Array, block_count: int) -> None:
    run_length = c.NIBBLE_BLOCK // 4
    for block in range(block_count):
        block_halves, out = (
            get_pointer(halves, block * c.NIBBLE_BLOCK),
            get_pointer(words, block * c.NIBBLE_WORDS),
        )
        peak = int32(0)
        for j in range(c.NIBBLE_BLOCK):
            peak = max(peak, int32(block_halves[j] & 0x7FFF))
        step = rules.compute_nibble_step(float_from_bits(int32(peak << 16)))
        inverse = float32(1) / float_from_bits(int32(step << 16)) if step else float32(0)
        for j in range(run_length):
            word = 0
            for k in range(4):
                value = float_from_bits(int32(int32(block_halves[k * run_length + j]) << 16))
                word |= rules.to_nibble(value * inverse) << (4 * k)
            out[j] = word
        out[run_length] = step


@jit_kernel
def _unpack_nibbles(words: Array, halves: Array, block_count: int) -> None:
    run_length = c.NIBBLE_BLOCK // 4
    for block in range(block_count):
        block_words, out = (
            get_pointer(words, block * c.NIBBLE_WORDS),
            get_pointer(halves, block * c.NIBBLE_BLOCK),
        )
        step = float_from_bits(int32(int32(block_words[run_length]) << 16))
        for k in range(4):
            for j in range(run_length):
                level = float32(((block_words[j] >> (4 * k)) & 15) - 8)
                out[k * run_length + j] = float_to_bits(level * step) >> 16
