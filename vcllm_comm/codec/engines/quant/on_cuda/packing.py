"""Writes tile headers and encoded lanes into packets, and reads them back."""

import torch
import triton
import triton.language as tl

from .....kernels import columns
from .....kernels.batch import Batch, EncodedTiles
from .....kernels.cuda.jit import (
    Block,
    c,
    count_blocks,
    float_from_bits,
    float_to_bits,
    jit_kernel,
    rules,
)
from .....kernels.cuda.levels import get_byte_offset, get_lane_span
from .....kernels.cuda.rows import load_tile_field
from .. import tables
from ..lanes import QUANT_ID, Lanes
from . import rans
from .rate import constants, rate_control, write_levels

_QUANT_ID = tl.constexpr(QUANT_ID)
_ENTRIES, _TILES, _COPIED_LANES, _COPIED_WORDS = map(tl.constexpr, (4096, 256, 4, 256))
_DROPPED = tl.constexpr(-1)
_COUNT_MASK = tl.constexpr((1 << tables.COUNT_BITS) - 1)


def write_packets(
    encoded: EncodedTiles, lanes: Lanes, codec_id: int, packets: torch.Tensor
) -> None:
    """Writes tile headers and lanes into `packets`, and zeroes the rest.

    Lanes that do not fit are dropped, and `encoded` is changed to match what receivers will decode.
    """
    batch, headers, float_headers, symbols = encoded
    words = packets.view(torch.int32)
    half_words = packets.view(torch.int16)
    offsets = batch.allocate_table(batch.lane_count, 1, torch.int32)
    _write_directory(
        batch.packet_count, batch.lanes, batch.packets, headers, float_headers, lanes.widths,
        lanes.counts, offsets, words, half_words, codec_id,
    )  # fmt: skip
    _copy_lanes(
        count_blocks(batch.lane_count, _COPIED_LANES), batch.lanes, batch.tiles, headers,
        float_headers, symbols, lanes.counts, lanes.words, offsets, half_words, batch.lane_count,
        codec_id,
    )  # fmt: skip


def read_packets(batch: Batch, packets: torch.Tensor) -> tuple[EncodedTiles, torch.Tensor]:
    """Returns the packets' symbols and checksum errors.

    Even corrupted bytes give symbols that are safe to reconstruct from. Each checksum error starts
    as the negative of the checksum or fingerprint stored in its packet.
    """
    encoded = EncodedTiles.empty(batch)
    half_words = packets.view(torch.int16)
    checksum_errors = batch.allocate_table(
        batch.packet_count, columns.CHECKSUM_ERROR_COLUMNS, torch.int32
    )
    spans = batch.allocate_table(batch.lane_count, 3, torch.int32)
    _read_headers(
        batch.packet_count, batch.lanes, batch.tiles, batch.packets, encoded.headers,
        encoded.float_headers, checksum_errors, packets.view(torch.int32), half_words, spans,
    )  # fmt: skip
    rans.decode_lanes(encoded, half_words, spans)
    return encoded, checksum_errors


@triton.jit
def _load_packet_range(packets: Block, COLUMN: tl.constexpr) -> Block:
    """Returns where this program's packet begins and ends, in tiles, lanes or words."""
    packet_row = packets + tl.program_id(0) * c.PACKET_COLUMNS + COLUMN
    return tl.load(packet_row), tl.load(packet_row + c.PACKET_COLUMNS)


@triton.jit
def _locate_directory(packets: Block, codec_id: Block) -> Block:
    """Returns a packet's range of lanes, and the 16-bit word at which its directory starts."""
    begin, end = _load_packet_range(packets, c.FIRST_LANE)
    side_end, _side = _load_packet_range(packets, c.FIRST_LEVEL_LANE)
    first_tile, end_tile = _load_packet_range(packets, c.FIRST_TILE)
    first_word, _word = _load_packet_range(packets, c.FIRST_WORD)
    directory = 2 * first_word + rate_control.count_fixed_words(end_tile - first_tile, 0)
    return begin, tl.where(codec_id == _QUANT_ID, end, side_end), directory


@jit_kernel(num_warps=16)
def _write_directory(
    lanes: Block,
    packets: Block,
    headers: Block,
    float_headers: Block,
    widths: Block,
    counts: Block,
    offsets: Block,
    words: Block,
    half_words: Block,
    codec_id: int,
) -> None:
    begin, end, directory = _locate_directory(packets, codec_id)
    first_word, end_word = _load_packet_range(packets, c.FIRST_WORD)
    offset = directory + end - begin
    filled_end = offset
    for first in range(begin, end, _ENTRIES):
        lane = first + tl.arange(0, _ENTRIES)
        count = tl.load(counts + lane, mask=lane < end, other=0)
        ends = offset + tl.cumsum(count, 0)
        offset += tl.sum(count)
        fits = ends <= 2 * end_word
        filled_end = tl.maximum(filled_end, tl.max(tl.where(fits, ends, 0)))
        entry = (
            tl.load(widths + lane, mask=lane < end, other=1) - 1
        ) << constants.COUNT_BITS | count
        tl.store(half_words + directory + lane - begin, tl.where(fits, entry, 0), mask=lane < end)
        tl.store(offsets + lane, tl.where(fits, ends - count, _DROPPED), mask=lane < end)
        lane_row, is_dropped = lanes + lane * c.LANE_COLUMNS, ~fits & (count > 0)
        is_side_dropped = tl.load(lane_row + c.HOLDS_LEVELS, mask=is_dropped, other=1) == 0
        dropped_header = (
            float_headers
            + tl.load(lane_row + c.TILE, mask=is_side_dropped, other=0) * c.FLOAT_HEADER_COLUMNS
        )
        tl.store(dropped_header + c.STEP, 0.0, mask=is_side_dropped)
        tl.store(dropped_header + c.FACTOR_UNIT, 0.0, mask=is_side_dropped)
    for first in range(filled_end, 2 * end_word, _ENTRIES):
        padding = first + tl.arange(0, _ENTRIES)
        tl.store(half_words + padding, 0, mask=padding < 2 * end_word)
    tl.debug_barrier()

    tl.store(words + first_word + c.CHECKSUM, 0)
    tl.store(words + first_word + c.FINGERPRINT, 0)
    tl.store(words + first_word + c.CODEC, codec_id)
    first_tile, end_tile = _load_packet_range(packets, c.FIRST_TILE)
    for first in range(first_tile, end_tile, _TILES):
        tile = first + tl.arange(0, _TILES)
        word, in_range = (
            first_word + c.PACKET_HEADER_WORDS + c.TILE_HEADER_WORDS * (tile - first_tile),
            tile < end_tile,
        )
        for column in tl.static_range(c.SENT_COLUMNS):
            field = tl.load(headers + tile * c.HEADER_COLUMNS + column, mask=in_range)
            tl.store(half_words + 2 * word + column, field, mask=in_range)
        for column in tl.static_range(c.FLOAT_HEADER_COLUMNS):
            float_field = tl.load(
                float_headers + tile * c.FLOAT_HEADER_COLUMNS + column, mask=in_range
            )
            tl.store(words + word + 2 + column, float_to_bits(float_field), mask=in_range)


@jit_kernel()
def _copy_lanes(
    lanes: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    counts: Block,
    lane_words: Block,
    offsets: Block,
    half_words: Block,
    lane_count: int,
    codec_id: int,
) -> None:
    raw_lane = tl.program_id(0) * _COPIED_LANES + tl.arange(0, _COPIED_LANES)
    lane = tl.minimum(raw_lane, lane_count - 1)
    start, length, _, holds_levels = get_lane_span(lanes, tiles, headers, float_headers, lane)
    is_listed = (raw_lane < lane_count) & ((codec_id == _QUANT_ID) | ~holds_levels)
    offset = tl.load(offsets + lane, mask=is_listed, other=0)
    count = tl.load(counts + lane, mask=is_listed & (offset != _DROPPED), other=0)
    lane_start = lane_words + (lane + 1) * constants.MAX_LANE_WORDS - count
    for first in range(0, tl.max(count), _COPIED_WORDS):
        i = first + tl.arange(0, _COPIED_WORDS)[None, :]
        mask = i < count[:, None]
        tl.store(
            half_words + offset[:, None] + i, tl.load(lane_start[:, None] + i, mask=mask), mask=mask
        )
    dropped_length = tl.where(holds_levels & (offset == _DROPPED), length, 0)
    byte_offset, is_int8 = get_byte_offset(lanes, headers, lane, start)
    for first in range(0, tl.max(dropped_length), _COPIED_WORDS):
        i = first + tl.arange(0, _COPIED_WORDS)[None, :]
        write_levels(symbols, byte_offset, is_int8, i, dropped_length, 0)


@triton.jit
def _load_header_field(
    half_words: Block, word: Block, COLUMN: tl.constexpr, max_value: Block
) -> Block:
    return tl.minimum(tl.load(half_words + 2 * word + COLUMN).to(tl.int32) & 0xFFFF, max_value)


@jit_kernel(num_warps=16, unaligned=("words", "halves"))
def _read_headers(
    lanes: Block,
    tiles: Block,
    packets: Block,
    headers: Block,
    float_headers: Block,
    checksum_errors: Block,
    words: Block,
    half_words: Block,
    spans: Block,
) -> None:
    first_word, end_word = _load_packet_range(packets, c.FIRST_WORD)
    first_tile, end_tile = _load_packet_range(packets, c.FIRST_TILE)
    codec_id = tl.load(words + first_word + c.CODEC)
    for first in range(first_tile, end_tile, _TILES):
        # Threads past the end repeat the last tile.
        tile = tl.minimum(first + tl.arange(0, _TILES), end_tile - 1)
        word = first_word + c.PACKET_HEADER_WORDS + c.TILE_HEADER_WORDS * (tile - first_tile)
        header, max_exponent = headers + tile * c.HEADER_COLUMNS, rules.MAX_EXPONENT
        row_count = _load_header_field(
            half_words, word, c.NONZERO_ROW_COUNT, load_tile_field(tiles, tile, c.ROW_COUNT)
        )
        tl.store(header + c.NONZERO_ROW_COUNT, row_count)
        column_count = _load_header_field(
            half_words, word, c.NONZERO_COLUMN_COUNT, load_tile_field(tiles, tile, c.COLUMN_COUNT)
        )
        tl.store(header + c.NONZERO_COLUMN_COUNT, column_count)
        exponent = tl.load(half_words + 2 * word + c.EXPONENT).to(tl.int32)
        tl.store(header + c.EXPONENT, rules.clamp(exponent, -max_exponent, max_exponent))
        tl.store(
            header + c.RANK,
            _load_header_field(half_words, word, c.RANK, load_tile_field(tiles, tile, c.MAX_RANK)),
        )
        tl.store(header + c.IS_INT8, (codec_id == _QUANT_ID).to(tl.int32))
        step = float_from_bits(tl.load(words + word + 2 + c.STEP))
        unit = float_from_bits(tl.load(words + word + 2 + c.FACTOR_UNIT))
        tl.store(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.STEP, step)
        tl.store(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.FACTOR_UNIT, unit)
    error_row = checksum_errors + tl.program_id(0) * c.CHECKSUM_ERROR_COLUMNS
    tl.store(error_row + c.CHECKSUM, -tl.load(words + first_word + c.CHECKSUM))
    tl.store(error_row + c.FINGERPRINT, -tl.load(words + first_word + c.FINGERPRINT))

    tl.debug_barrier()
    begin, end, directory = _locate_directory(packets, codec_id)
    _begin, last = _load_packet_range(packets, c.FIRST_LANE)
    offset, limit = directory + end - begin, 2 * end_word
    for first in range(begin, last, _ENTRIES):
        lane = first + tl.arange(0, _ENTRIES)
        entry = (
            tl.load(half_words + directory + lane - begin, lane < end, other=0).to(tl.int32)
            & 0xFFFF
        )
        count = entry & _COUNT_MASK
        ends = offset + tl.cumsum(count, 0)
        offset += tl.sum(count)
        width = tl.where(lane < end, (entry >> constants.COUNT_BITS) + 1, 0)
        tl.store(spans + 3 * lane, tl.minimum(ends - count, limit), mask=lane < last)
        tl.store(spans + 3 * lane + 1, tl.minimum(ends, limit), mask=lane < last)
        tl.store(spans + 3 * lane + 2, width, mask=lane < last)
        lane_row = lanes + lane * c.LANE_COLUMNS
        is_int16 = tl.load(lane_row + c.HOLDS_LEVELS, mask=width > 8, other=0) != 0
        int16_header = (
            headers + tl.load(lane_row + c.TILE, mask=is_int16, other=0) * c.HEADER_COLUMNS
        )
        tl.store(int16_header + c.IS_INT8, 0, mask=is_int16)
