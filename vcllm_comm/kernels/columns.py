"""The column indices of the tables that the kernels share, and the sizes that they assume."""

# Batch.tiles. ROW_LINE and COLUMN_LINE index per-line arrays. SIDE_OFFSET and LEVEL_OFFSET index
# the symbols.
(
    ROW_COUNT,
    COLUMN_COUNT,
    ROW_LINE,
    COLUMN_LINE,
    SIDE_OFFSET,
    LEVEL_OFFSET,
    PACKET,
    MAX_RANK,
    FIRST_CELL,
) = range(9)
TILE_COLUMNS = 9

# Batch.packets. An extra last row marks where the last packet ends.
FIRST_TILE, FIRST_LANE, FIRST_LEVEL_LANE, FIRST_WORD = range(4)
PACKET_COLUMNS = 4

# Batch.lanes. The offset counts from the start of the tile's side information or levels.
TILE, OFFSET, HOLDS_LEVELS = range(3)
LANE_COLUMNS = 3

# EncodedTiles.headers. IS_INT8 is not sent. It is set if a GPU stores the tile's levels as int8, in
# the first half of their int16 slots. quant does so whenever they fit.
NONZERO_ROW_COUNT, NONZERO_COLUMN_COUNT, EXPONENT, RANK, IS_INT8 = range(5)
HEADER_COLUMNS, SENT_COLUMNS = 5, 4

# EncodedTiles.float_headers. In a tile with NONZERO_ROW_COUNT 0, every entry is FACTOR_UNIT.
STEP, FACTOR_UNIT = range(2)
FLOAT_HEADER_COLUMNS = 2

# Analysis.tile_statistics, which stay on the sender.
(
    PRESCALE,  # The power of two that brings the largest row's RMS near 1.
    GRADIENT_RMS,  # The gradient's RMS, times PRESCALE.
    RESIDUAL_RATIO,  # The residual's RMS, in rows with a nonzero gradient, over the gradient's RMS.
    ERROR_ENERGY,  # The encoding error's energy, times PRESCALE squared.
    RESIDUAL_GAIN,  # The residual times this is added to the gradient.
    CLIP_SCALE,  # The factor that clips the residual to its limit, or 1.
    TILE_SCALE,  # The factor from the scaled tile, whose RMS is 1, to the packet's units.
    SCALE_BITS,  # The approximate size in bits of the lines' scales.
    PREDICTION_RESIDUAL_RMS,
    PREDICTION_RESIDUAL_PEAK,
    LOG_RMS,  # log2 of the prediction residual's RMS, in units that give all tiles equal noise.
    GAIN,  # The factor from prediction residuals to levels.
    ROUNDING,  # Added to a level's magnitude before truncation.
    IS_RESTAGED,  # Whether a GPU must copy the tile to fp16 a second time.
) = range(14)
STATISTICS_COLUMNS = 14

# Analysis.rate_state, by packet. TARGET_BITS is the levels' size that the rate curve predicts. BIAS
# is the levels' excess over TARGET_BITS, as a fraction of their budget. quant sends a SENT_FRACTION
# of the levels, which is 1 unless no target makes them fit.
(
    TARGET_BITS,
    IS_PENDING,
    UNDER_TARGET_BITS,
    UNDER_USED_BITS,
    OVER_TARGET_BITS,
    OVER_USED_BITS,
    BIAS,
    SENT_FRACTION,
) = range(8)
RATE_STATE_COLUMNS = 8

# The first 32-bit words of a packet. Four more follow for each tile.
CHECKSUM, FINGERPRINT, CODEC = range(3)
PACKET_HEADER_WORDS, TILE_HEADER_WORDS = 3, 4

# A receiver's errors in CHECKSUM and FINGERPRINT. Both are zero after decoding a valid packet.
CHECKSUM_ERROR_COLUMNS = 2

# A rate curve has a row of bits and a row of roundings, by log2 of the levels' RMS.
CURVE_POINTS, CURVE_START, CURVE_POINTS_PER_OCTAVE = 64, -3, 4

# NonzeroBitmaps.layout. A tensor is a stack of matrices of HEIGHT by WIDTH. FIRST_ROW and
# FIRST_COLUMN index NonzeroBitmaps.line_flags.
FIRST_BITMAP_WORD, HEIGHT, WIDTH, FIRST_ROW, FIRST_COLUMN = range(5)
LAYOUT_COLUMNS = 5

# The gradient scan's counts for a tensor. An isolated zero is a zero outside the mask whose row and
# column both have a nonzero value. IS_UNMASKED is set if an entry inside the mask is nonzero.
ISOLATED_ZEROS, IS_UNMASKED, HAS_NONZERO = range(3)
COUNT_COLUMNS = 3

MAX_SIDE = 4096
"""The limit on a tile's side, because one GPU program holds a value for each of a tile's rows."""
BLOCK_LINES = 64
"""The number of rows or columns that one GPU program handles. A square of this side is a *cell*."""
COPIED_VALUES = 8192
"""The number of values that one GPU program copies to or from a collective's buffer."""
SCAN_VALUES = 4096
"""The number of values that one GPU program reads in a gradient scan."""
LANE_SYMBOLS = 2048
"""The maximum number of symbols in a lane, which is entropy-coded independently of other lanes."""
SEGMENT_SYMBOLS = 128
"""The number of side-information symbols per rANS table, since their magnitude varies."""
WINDOW_SYMBOLS, SAMPLED_SYMBOLS = 256, 32
"""In a large packet, a rate trial reads only SAMPLED_SYMBOLS levels of each window."""
NIBBLE_BLOCK, NIBBLE_WORDS = 32, 9
"""In 4-bit packing: the values in a block, which share a step, and the block's 16-bit words."""
