"""quant's entropy coding in Numba."""

from .packing import read_packets, write_packets
from .rans import encode_lanes
from .rate import scan_symbols, update_rate_control

__all__ = ["encode_lanes", "read_packets", "scan_symbols", "update_rate_control", "write_packets"]
