"""Helpers for codecs, such as video, whose payload follows quant-encoded side information."""

from collections.abc import Iterator

import numpy as np
import torch

from ...kernels import columns as c
from ...kernels.batch import Batch, EncodedTiles
from ...kernels.transfers import fetch_arrays, to_memoryview
from ..format.fields import require_well_formed
from .quant import lanes, tables
from .registry import CODEC_IDS


def compute_side_end(batch: Batch, side: lanes.Lanes) -> int:
    """Returns the byte offset of a sender's payload, in a batch of one packet."""
    return batch.count_fixed_bytes(0, with_levels=False) + 2 * int(
        side.packet_costs[0, tables.WORD_COUNT]
    )


def find_payload_start(batch: Batch, index: int, packet: memoryview) -> int:
    """Returns the byte offset of a received packet's payload, just past its side information."""
    directory = 4 * (c.PACKET_HEADER_WORDS + c.TILE_HEADER_WORDS * len(batch.shapes[index]))
    entries = np.frombuffer(
        packet[directory : batch.count_fixed_bytes(index, with_levels=False)], "<u2"
    )
    return directory + entries.nbytes + 2 * int((entries % (1 << tables.COUNT_BITS)).sum())


def iterate_payloads(
    name: str, encoded: EncodedTiles, checksum_errors: torch.Tensor, packets: torch.Tensor
) -> Iterator[tuple[memoryview, list[torch.Tensor]]]:
    """Yields each payload and the level tensors to decode it into, from quant's `decode` result.

    Skips corrupted packets, which `checksum_errors` reports, and quant's packets, which are already
    decoded.
    """
    headers, float_headers, host_checksum_errors = fetch_arrays(
        [encoded.headers, encoded.float_headers, checksum_errors]
    )
    batch = encoded.batch
    data = to_memoryview(packets)
    for index, size in enumerate(batch.sizes):
        packet_bytes = data[4 * batch.host_packets[index, c.FIRST_WORD] :][:size]
        codec_id = np.frombuffer(packet_bytes, "<i4")[c.CODEC]
        if host_checksum_errors[index, c.CHECKSUM] or codec_id == lanes.QUANT_ID:
            continue
        require_well_formed(codec_id == CODEC_IDS[name], f"its codec is not {name}")
        if levels := get_level_views(encoded, headers, float_headers, index):
            yield packet_bytes[find_payload_start(batch, index, packet_bytes) :], levels


def count_levels(headers: np.ndarray, float_headers: np.ndarray) -> np.ndarray:
    return (
        headers[:, c.NONZERO_ROW_COUNT]
        * headers[:, c.NONZERO_COLUMN_COUNT]
        * (float_headers[:, c.STEP] != 0)
    )


def get_level_views(
    encoded: EncodedTiles, headers: np.ndarray, float_headers: np.ndarray, packet_index: int
) -> list[torch.Tensor]:
    """Returns a view of the levels of each of a packet's tiles, skipping tiles with none."""
    tiles = slice(*encoded.batch.host_packets[packet_index : packet_index + 2, c.FIRST_TILE])
    starts = encoded.batch.host_tiles[tiles, c.LEVEL_OFFSET]
    counts = count_levels(headers, float_headers)[tiles]
    spans = zip(starts.tolist(), counts.tolist(), strict=True)
    return [encoded.symbols[start : start + count] for start, count in spans if count]
