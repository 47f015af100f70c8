"""The checksum of a packet's words."""

import torch
from numpy import int64
from numpy import ndarray as Array

from .. import columns as c
from ..batch import Batch
from .jit import get_pointer, jit_kernel, rules


def add_checksums(
    batch: Batch, packets: torch.Tensor, checksum_errors: torch.Tensor | None
) -> None:
    """Adds each packet's checksum to its `checksum_errors` row, or if None, to its first word."""
    words = packets.view(torch.int32).numpy()
    table = batch.host_packets
    for packet in range(batch.packet_count):
        packet_words = words[table[packet, c.FIRST_WORD] : table[packet + 1, c.FIRST_WORD]]
        _add_checksum(
            packet_words,
            packet_words if checksum_errors is None else checksum_errors.numpy()[packet],
        )


@jit_kernel
def _add_checksum(words: Array, out: Array) -> None:
    total, word_pointer = rules.CHECKSUM_SEED, get_pointer(words, 0)
    for index in range(1, len(words)):
        total += rules.compute_checksum_term(int64(word_pointer[index]), index)
    out[c.CHECKSUM] += total
