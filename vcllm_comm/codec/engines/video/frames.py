"""Converts int8 levels to 8-bit frames, and back."""

import math

import torch

from .engine import GREY, FrameShape

BLOCK = 16
# Viewing a block's 16-byte row as one element makes reordering blocks many times quicker.
_BLOCK_ROW = torch.complex128


def count_frames(level_count: int, shape: FrameShape) -> int:
    return math.ceil(level_count / math.prod(shape))


def pack_frames(levels: torch.Tensor, shape: FrameShape) -> torch.Tensor:
    """Fills frames block by block, so that the padding is whole grey blocks, which are cheap."""
    height, width = shape
    count = count_frames(len(levels), shape)
    samples = levels.new_empty(count * height * width, dtype=torch.uint8)
    torch.add(levels.view(torch.uint8), GREY, out=samples[: len(levels)])
    samples[len(levels) :] = GREY
    blocks = samples.view(_BLOCK_ROW).view(-1, width // BLOCK, BLOCK)
    return blocks.transpose(1, 2).contiguous().view(torch.uint8).view(count, height, width)


def unpack_frames(frames: torch.Tensor, level_count: int) -> torch.Tensor:
    rows = frames.view(_BLOCK_ROW).view(-1, BLOCK, frames.shape[2] // BLOCK)
    samples = rows.transpose(1, 2).contiguous().view(-1).view(torch.uint8)
    return samples[:level_count].sub_(GREY).view(torch.int8)
