"""Encodes a tile with less quantisation noise in its more sensitive rows and columns."""

import torch

from .. import kernels
from ..codec.encoder import EVEN, Encoder, use_codec_context
from ..codec.engines.base import LevelCodec
from ..codec.format.packet import PacketPart
from ..codec.tensor import compute_tile_offsets, trim_packet
from ..codec.tiling import Region
from ..kernels import columns as c
from ..kernels import rules

# A part's shape, size, flag and length take at most this many bytes.
_PART_HEADER_BYTES = 12
# A row's or column's noise is within a factor of 2**(_MAX_SCALE_CODE / 2) of the tile's typical.
_MAX_SCALE_CODE = 24


def encode_tile(
    codec: LevelCodec, tile: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, bits: float
) -> tuple[PacketPart, float]:
    """Minimise the sum of `rows[i] * columns[j] * error[i, j] ** 2` over a finite tile.

    The tile is divided by row and column scales that equalise those weights, and encoded with
    uniform noise. The scales replace those in the packet, so that any decoder multiplies them back.
    Return the part and the weighted squared quantiser step, which each further bit divides by 4.
    """
    encoder = Encoder(codec, bits, EVEN)
    shapes = ((len(rows), len(columns)),)
    size = encoder.compute_packet_size(shapes, _PART_HEADER_BYTES)
    batch = encoder.get_batch((shapes,), (size,))
    passes = kernels.get_kernels(codec.device)
    regions = [Region(0, len(rows), len(columns), len(columns))]
    with use_codec_context(codec.device):
        tile = tile.to(codec.device).contiguous()
        logs = [weights.to(codec.device).log2() for weights in (rows, columns)]
        centres = [log.mean().round() for log in logs]
        codes = [
            (log - centre).round().clamp(-_MAX_SCALE_CODE, _MAX_SCALE_CODE)
            for log, centre in zip(logs, centres, strict=True)
        ]
        scaled = tile.float() * (codes[0] / 2).exp2()[:, None] * (codes[1] / 2).exp2()
        if scaled.min() == scaled.max():
            # A constant tile is stored as one value, which no scale would multiply back.
            scaled = tile.float()
            codes = [torch.zeros_like(axis_codes) for axis_codes in codes]
        analysis = passes.analyse_tiles(
            batch, compute_tile_offsets(regions, scaled), None, encoder.shaping
        )
        header = analysis.encoded.headers[0].tolist()
        if header[c.NONZERO_ROW_COUNT]:
            symbols = analysis.encoded.symbols[: sum(shapes[0])].split([*shapes[0]])
            for axis in zip(
                symbols,
                codes,
                header[c.NONZERO_ROW_COUNT : c.NONZERO_COLUMN_COUNT + 1],
                strict=True,
            ):
                _write_scale_codes(*axis)
            analysis = analysis._replace(expanded=())
        data = encoder.encode_analysed(analysis, compute_tile_offsets(regions, tile))
        step = analysis.encoded.float_headers[0, c.STEP].item() * 2.0 ** header[c.EXPONENT]
        return PacketPart(shapes, size, trim_packet(data)), step**2 * 2.0 ** float(sum(centres))


def _write_scale_codes(symbols: torch.Tensor, codes: torch.Tensor, nonzero_count: int) -> None:
    """Write one axis's scale `codes` into `symbols`, keeping the symbols of all-zero lines.

    This is a vectorised `rules.encode_line_symbol`.
    """
    if nonzero_count == len(symbols):
        symbols.copy_(codes)
        return
    zero_line_symbol = int(rules.get_zero_line_symbol(nonzero_count, len(symbols)))
    symbols.copy_(
        torch.where(
            symbols == zero_line_symbol, zero_line_symbol, codes + (codes >= 0) + zero_line_symbol
        )
    )
