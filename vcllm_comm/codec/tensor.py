"""`compress` and `decompress`: one whole tensor to bytes and back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ..config import Config, parse_choice
from ..errors import PacketError
from ..kernels import columns
from ..kernels.batch import TileOffsetCache, TileOffsets, get_cached_batch
from ..kernels.transfers import to_memoryview, upload_array
from . import tiling
from .encoder import (
    CENTRED,
    EVEN,
    Encoder,
    Noise,
    decode_packets,
    use_codec_context,
    validate_checksums,
)
from .engines.base import LevelCodec
from .engines.registry import CODEC_NAMES, REGISTRY
from .engines.select import select_codec
from .engines.video.codec import VideoCodec
from .engines.video.engine import VideoEngine
from .format import legacy, packet
from .format.fields import Reader, require_well_formed
from .format.packet import PacketPart, StoredTensor, StoredTiles
from .heuristics import is_weight_like
from .rate import RateHistory
from .tiling import DTYPES, Region

# A part's size and length fields grow by at most this many bytes once they are filled in.
_NUMBER_BYTES = 6
# The default `max_values` is the larger of these limits. Only constant and nearly all-zero tensors
# exceed both.
_DEFAULT_MAX_VALUES = 1 << 26
_DEFAULT_MAX_VALUES_PER_BYTE = 256


def compress(
    tensor: torch.Tensor,
    bits: float = 2.0,
    *,
    codec: str = "auto",
    backend: str = "auto",
    noise: str = "auto",
) -> bytes:
    """Compress a tensor to about `bits` per value, including headers.

    Tensors of under 4,096 values are stored uncompressed. Constant ones, and ones that are mostly
    rows of zeros, may take fewer bits than requested.

    Args:
        tensor: Dense, in float32, bfloat16 or float16, on the CPU or a CUDA device.
        bits: From 0.5 to 8.
        codec: As in `Config`.
        backend: As in `Config`.
        noise: `even` minimises the squared error. `relative` scales the error with each row's and
            column's RMS, which degrades a model less. `auto` is `relative` for a Parameter or for
            values that look like a trained matrix, and `even` otherwise.
    """
    config = Config(bits=bits, codec=codec, backend=backend)
    check_tensor(tensor, "The tensor")
    noise = parse_choice("noise", noise, ("auto", "even", "relative"))
    if tensor.numel() < tiling.MIN_COMPRESSED_VALUES:
        data = bytes(to_memoryview(tensor.detach())) if tensor.numel() else b""
        return StoredTensor(tensor.dtype, tuple(tensor.shape), data).to_bytes()
    if noise == "auto" and (isinstance(tensor, nn.Parameter) or is_weight_like(tensor)):
        noise = "relative"
    encoder = open_encoder(config, tensor.device, CENTRED if noise == "relative" else EVEN)
    return encode_tensor(encoder, tensor)


def encode_tensor(
    encoder: Encoder,
    tensor: torch.Tensor,
    rate_history: RateHistory | None = None,
    max_tiles: int = packet.MAX_PART_TILES,
) -> bytes:
    """Encodes `tensor` within `encoder.bits` per value, unless non-finite marks take more.

    A part is decoded as a unit, so a low `max_tiles` lets a reader decode in small increments.
    """
    with use_codec_context(tensor.device):
        values = tensor.detach().contiguous()
        shape = tuple(tensor.shape)
        min_value, max_value = torch.stack(values.aminmax()).tolist()
        if min_value == max_value:
            return StoredTensor(tensor.dtype, shape, float(min_value)).to_bytes()
        finite = values if math.isfinite(max_value - min_value) else values.nan_to_num(0, 0, 0)
        tiles = StoredTiles(tiling.choose_matrix_width(shape), encoder.codec.max_rank, [])
        nonfinite_source = None if finite is values else values
        for regions, part in plan_parts(encoder, tensor.dtype, shape, nonfinite_source, max_tiles):
            batch = encoder.get_batch((part.shapes,), (part.size,))
            data, _ = encoder.encode(
                batch, compute_tile_offsets(regions, finite), rate_history=rate_history
            )
            tiles.parts.append(replace(part, data=trim_packet(data)))
        return StoredTensor(tensor.dtype, shape, tiles).to_bytes()


def plan_parts(
    encoder: Encoder,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    nonfinite_source: torch.Tensor | None = None,
    max_tiles: int = packet.MAX_PART_TILES,
) -> Iterator[tuple[Sequence[Region], PacketPart]]:
    """Yields each part's regions, and the part with its `size` set and empty `data`.

    `nonfinite_source` is the tensor itself if it has non-finite values to mark, and otherwise None.
    """
    header = StoredTensor(
        dtype, shape, StoredTiles(tiling.choose_matrix_width(shape), encoder.codec.max_rank, [])
    )
    overhead = len(header.to_bytes()) + _NUMBER_BYTES
    for regions in _group_into_parts(tiling.split_into_tiles(shape), max_tiles):
        shapes = tuple(region.shape for region in regions)
        marks = None
        if nonfinite_source is not None:
            tile_marks = [
                packet.compute_marks(region.get_view(nonfinite_source)).flatten()
                for region in regions
            ]
            marks = torch.cat(tile_marks).cpu().numpy()
        part = PacketPart(shapes, 0, b"", marks)
        yield (
            regions,
            replace(
                part, size=encoder.compute_packet_size(shapes, overhead + len(part.to_bytes()))
            ),
        )
        overhead = _NUMBER_BYTES


def decompress(
    data: bytes | bytearray | memoryview,
    *,
    device: torch.device | str = "cpu",
    backend: str = "auto",
    max_values: int | None = None,
) -> torch.Tensor:
    """Return the tensor that `compress` encoded, with its shape and dtype.

    Args:
        data: What `compress` returned, in this release or an earlier one.
        device: The device on which to decode and return the tensor.
        backend: Which video decoder to use, as in `Config`. quant needs none.
        max_values: The largest tensor to allocate. By default, 256 values for each byte of `data`,
            and 2**26 at least, so that a small packet cannot allocate gigabytes.

    Raises:
        PacketError: A ValueError, for truncated or corrupted bytes, for more than `max_values`
            values, or for a tensor that does not fit in memory.
    """
    backend = Config(backend=backend).backend
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"decompress takes the bytes from compress, not {type(data).__name__}.")
    data = bytes(data)
    if max_values is None:
        max_values = max(_DEFAULT_MAX_VALUES, _DEFAULT_MAX_VALUES_PER_BYTE * len(data))
    reader, version, dtype, shape = packet.read_header(data, max_values)
    device = torch.empty(0, device=device).device
    try:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        raise PacketError(
            f"The packet holds a tensor of shape {shape}, or "
            f"{math.prod(shape) * dtype.itemsize / 1e9:.1f} GB, and {device} is out of memory. "
            "Free some memory. If you expected a smaller tensor, pass max_values to reject it."
        ) from error
    _decode_values(reader, version, tensor, backend)
    return tensor


def _decode_values(reader: Reader, version: int, tensor: torch.Tensor, backend: str) -> None:
    value_count = tensor.numel()
    dtype = tensor.dtype
    device = tensor.device

    def open_engine(name: str) -> VideoEngine:
        codec = select_decoder(backend, name, device)
        assert isinstance(codec, VideoCodec)
        return codec.engine

    if version < packet.VERSION:
        width = packet.read_width(reader)
        shapes, matrices = legacy.read_tiles(reader, version, dtype, value_count, open_engine)
        for region, matrix in zip(locate_tiles(shapes, value_count, width), matrices, strict=True):
            region.get_view(tensor).copy_(matrix)
    elif isinstance(values := packet.read_values(reader, dtype, value_count), StoredTiles):
        _decode_tiles(values, tensor, backend)
    elif isinstance(values, float):
        tensor.copy_(torch.tensor(values, dtype=torch.float32))
    elif value_count:
        tensor.copy_(torch.frombuffer(bytearray(values), dtype=dtype).view(tensor.shape))


def open_encoder(config: Config, device: torch.device, noise: Noise = EVEN) -> Encoder:
    codec = select_codec(config.backend, config.codec, device, config.bits)
    return Encoder(codec, config.bits, noise)


def check_tensor(tensor: object, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} is {tensor.dtype}. Cast it to float32, bfloat16 or float16.")
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(
            f"{name} is {tensor.layout} on {tensor.device}. Pass a dense CPU or CUDA tensor."
        )


def _decode_tiles(tiles: StoredTiles, tensor: torch.Tensor, backend: str) -> None:
    shapes = [shape for part in tiles.parts for shape in part.shapes]
    device = tensor.device
    remaining = iter(locate_tiles(shapes, tensor.numel(), tiles.width))
    with use_codec_context(device):
        for part in tiles.parts:
            regions = [next(remaining) for _ in part.shapes]
            data = pad_packet(part)
            codec = select_decoder(backend, read_codec_name(data), device)
            batch = get_cached_batch((part.shapes,), (part.size,), tiles.max_rank, device)
            checksum_errors = decode_packets(
                codec, batch, upload_array(data, device), compute_tile_offsets(regions, tensor)
            )
            validate_checksums(*checksum_errors[0].tolist())
            if part.marks is not None:
                marks = upload_array(part.marks, device).split([region.size for region in regions])
                for region, tile_marks in zip(regions, marks, strict=True):
                    packet.apply_marks(region.get_view(tensor), tile_marks.view(region.shape))


def trim_packet(data: torch.Tensor) -> bytes:
    """Returns a packet's bytes without the trailing zeros, as `PacketPart.data` stores them."""
    return bytes(to_memoryview(data)).rstrip(b"\0")


def pad_packet(part: PacketPart) -> np.ndarray:
    """Returns the part's packet, zero-padded to `part.size`."""
    return np.frombuffer(bytearray(part.data.ljust(part.size, b"\0")), np.uint8)


def read_codec_name(data: np.ndarray) -> str:
    name = CODEC_NAMES.get(data.view("<i4")[columns.CODEC])
    require_well_formed(name, "its codec is unknown")
    return str(name)


def select_decoder(backend: str, name: str, device: torch.device) -> LevelCodec:
    """Returns a decoder for codec `name`. `backend` applies only if the codec has several."""
    has_several_backends = sum(entry.name == name for entry in REGISTRY) > 1
    return select_codec(backend if has_several_backends else "auto", name, device, bits=None)


def locate_tiles(shapes: Sequence[tuple[int, int]], value_count: int, width: int) -> list[Region]:
    regions = tiling.lay_out_tiles(shapes, value_count, width)
    require_well_formed(regions is not None, "its tiles do not fill its shape")
    return regions or []


def _group_into_parts(regions: Sequence[Region], max_tiles: int) -> Iterator[Sequence[Region]]:
    """Groups the tiles into as few parts as the limits allow, with near-equal tile counts."""
    tiles_per_part = min(
        max_tiles, packet.MAX_PART_VALUES // max(region.size for region in regions)
    )
    part_count = math.ceil(len(regions) / tiles_per_part)
    for index in range(part_count):
        yield regions[len(regions) * index // part_count : len(regions) * (index + 1) // part_count]


def compute_tile_offsets(regions: Iterable[Region], tensor: torch.Tensor) -> TileOffsets:
    return TileOffsetCache([region.to_tile_spec(0) for region in regions]).get_offsets([tensor])
