"""Writes tile headers and encoded lanes into packets, and reads them back."""

import numpy as np
import torch
from numpy import ndarray as Array

from .....kernels import columns as c
from .....kernels.batch import Batch, EncodedTiles
from .....kernels.cpu.jit import (
    float_from_bits,
    float_to_bits,
    get_pointer,
    jit_inline,
    jit_kernel,
    rules,
)
from .....kernels.cpu.levels import get_lane_span
from .. import tables
from ..lanes import QUANT_ID, Lanes
from . import rans
from .rate import rate_control


def write_packets(
    encoded: EncodedTiles, lanes: Lanes, codec_id: int, packets: torch.Tensor
) -> None:
    """Writes tile headers and lanes into `packets`, and zeroes the rest.

    Lanes that do not fit are dropped, and `encoded` is changed to match what receivers will decode.
    """
    batch = encoded.batch
    packets.zero_()
    arrays = batch.lanes, batch.tiles, batch.packets, *encoded[1:], *lanes[1:4]
    views = packets.view(torch.int32), packets.view(torch.int16)
    _write_packets(*(array.numpy() for array in (*arrays, *views)), codec_id)


def read_packets(batch: Batch, packets: torch.Tensor) -> tuple[EncodedTiles, torch.Tensor]:
    """Returns the packets' symbols and checksum errors.

    Even corrupted bytes give symbols that are safe to reconstruct from. Each checksum error starts
    as the negative of the checksum or fingerprint stored in its packet.
    """
    encoded = EncodedTiles.empty(batch)
    checksum_errors = batch.allocate_table(
        batch.packet_count, c.CHECKSUM_ERROR_COLUMNS, torch.int32
    )
    spans = np.zeros((batch.lane_count, 3), np.int64)
    words = np.concatenate([packets.numpy().view(np.uint16), np.zeros(rans.PADDING_WORDS, "u2")])
    arrays = batch.tiles, batch.packets, encoded.headers, encoded.float_headers, checksum_errors
    _read_headers(*(array.numpy() for array in arrays), words.view(np.int32), words, spans)
    rans.decode_lanes(encoded, words, spans)
    return encoded, checksum_errors


@jit_inline
def _locate_directory(packets: Array, packet: int, codec_id: int) -> tuple[int, int, int]:
    """Returns a packet's range of lanes, and the 16-bit word at which its directory starts."""
    packet_row, next_row = packets[packet], packets[packet + 1]
    end = next_row[c.FIRST_LANE] if codec_id == QUANT_ID else packet_row[c.FIRST_LEVEL_LANE]
    header_words = rate_control.count_fixed_words(
        next_row[c.FIRST_TILE] - packet_row[c.FIRST_TILE], 0
    )
    return packet_row[c.FIRST_LANE], end, 2 * packet_row[c.FIRST_WORD] + header_words


@jit_kernel
def _write_packets(
    lanes: Array,
    tiles: Array,
    packets: Array,
    headers: Array,
    float_headers: Array,
    symbols: Array,
    widths: Array,
    counts: Array,
    lane_words: Array,
    words: Array,
    half_words: Array,
    codec_id: int,
) -> None:
    for packet in range(len(packets) - 1):
        begin, end, directory = _locate_directory(packets, packet, codec_id)
        offset, limit = directory + end - begin, 2 * packets[packet + 1, c.FIRST_WORD]
        for lane in range(begin, end):
            count = counts[lane, 0]
            if offset + count <= limit:
                half_words[directory + lane - begin] = (
                    widths[lane, 0] - 1
                ) << tables.COUNT_BITS | count
                lane_start = get_pointer(lane_words, (lane + 1) * tables.MAX_LANE_WORDS - count)
                out = get_pointer(half_words, offset)
                for i in range(count):
                    out[i] = lane_start[i]
            elif lanes[lane, c.HOLDS_LEVELS]:
                start, length = get_lane_span(lanes, tiles, headers, float_headers, lane)
                for i in range(length):
                    symbols[start + i] = 0
            elif count:
                float_headers[lanes[lane, c.TILE], c.STEP] = float_headers[
                    lanes[lane, c.TILE], c.FACTOR_UNIT
                ] = 0
            offset += count

        first_word, first_tile = packets[packet, c.FIRST_WORD], packets[packet, c.FIRST_TILE]
        words[first_word + c.CODEC] = codec_id
        for tile in range(first_tile, packets[packet + 1, c.FIRST_TILE]):
            word = first_word + c.PACKET_HEADER_WORDS + c.TILE_HEADER_WORDS * (tile - first_tile)
            for column in range(c.SENT_COLUMNS):
                half_words[2 * word + column] = headers[tile, column]
            for column in range(c.FLOAT_HEADER_COLUMNS):
                words[word + 2 + column] = float_to_bits(float_headers[tile, column])


@jit_kernel
def _read_headers(
    tiles: Array,
    packets: Array,
    headers: Array,
    float_headers: Array,
    checksum_errors: Array,
    words: Array,
    half_words: Array,
    spans: Array,
) -> None:
    for packet in range(len(checksum_errors)):
        first_word, first_tile = packets[packet, c.FIRST_WORD], packets[packet, c.FIRST_TILE]
        error_row = checksum_errors[packet]
        error_row[c.CHECKSUM] = -words[first_word + c.CHECKSUM]
        error_row[c.FINGERPRINT] = -words[first_word + c.FINGERPRINT]
        for tile in range(first_tile, packets[packet + 1, c.FIRST_TILE]):
            word = first_word + c.PACKET_HEADER_WORDS + c.TILE_HEADER_WORDS * (tile - first_tile)
            header, exponent = (
                get_pointer(half_words, 2 * word),
                np.int16(half_words[2 * word + c.EXPONENT]),
            )
            headers[tile, c.NONZERO_ROW_COUNT] = min(
                header[c.NONZERO_ROW_COUNT], tiles[tile, c.ROW_COUNT]
            )
            headers[tile, c.NONZERO_COLUMN_COUNT] = min(
                header[c.NONZERO_COLUMN_COUNT], tiles[tile, c.COLUMN_COUNT]
            )
            headers[tile, c.EXPONENT] = rules.clamp(
                exponent, -rules.MAX_EXPONENT, rules.MAX_EXPONENT
            )
            headers[tile, c.RANK] = min(header[c.RANK], tiles[tile, c.MAX_RANK])
            for column in range(c.FLOAT_HEADER_COLUMNS):
                float_headers[tile, column] = float_from_bits(words[word + 2 + column])

        begin, end, directory = _locate_directory(packets, packet, words[first_word + c.CODEC])
        offset, limit = directory + end - begin, 2 * packets[packet + 1, c.FIRST_WORD]
        for lane in range(begin, end):
            entry = half_words[directory + lane - begin]
            spans[lane, 0] = min(offset, limit)
            offset += entry & ((1 << tables.COUNT_BITS) - 1)
            spans[lane, 1], spans[lane, 2] = min(offset, limit), (entry >> tables.COUNT_BITS) + 1
