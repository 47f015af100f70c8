"""Tests and times a codec on whole packets, since one that imports may still fail to encode."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ... import kernels
from ...errors import EngineError, PacketError
from ...kernels import columns
from ...kernels.batch import Analysis, Feedback, Shapes, TileOffsetCache
from ...kernels.gradient_scan import NonzeroBitmaps, Runs
from ...kernels.spans import Spans
from ..encoder import RELATIVE, Encoder, decode_packets, use_codec_context, validate_checksums
from ..rate import RateHistory
from .base import LevelCodec, describe_codec
from .quant.codec import QuantCodec
from .timing import SAMPLE_NOISE_STD, SAMPLE_RANK, create_noisy_sample, time_stages

# The prediction alone gives 20 dB, and each bit about 5 more.
_MIN_SNR_DB = 19.5
_MIN_SNR_DB_PER_BIT = 2.0
# With fewer bits, the sample's packet is too small for its prediction factors.
_MIN_BITS = 0.5
_MAX_PREDICTION_RMS = 1.1 * SAMPLE_NOISE_STD
_MAX_RESIDUAL_MISMATCH = 1e-4


@dataclass(frozen=True)
class RoundTripResult:
    """A codec's results on the matrix from `create_noisy_sample`."""

    bits_per_value: float
    snr_db: float


class _Trial:
    """Concatenated sample tiles of `shapes`, with the state to encode and decode them."""

    def __init__(
        self,
        encoder: Encoder,
        shapes: Shapes,
        dtype: torch.dtype = torch.float32,
        error_dtype: torch.dtype | None = torch.float32,
    ) -> None:
        self.encoder = encoder
        self.rate_history = RateHistory()
        samples = {
            shape: create_noisy_sample(*shape).to(encoder.device, dtype).flatten()
            for shape in set(shapes)
        }
        self.values = torch.cat([samples[shape] for shape in shapes])
        self.residuals = torch.zeros_like(self.values, dtype=error_dtype)
        self.batch = encoder.get_batch((shapes,), (encoder.compute_packet_size(shapes),))
        starts = self.batch.value_counts.cumsum() - self.batch.value_counts
        self.offset_cache = TileOffsetCache(
            [(0, start, *shape, shape[1]) for start, shape in zip(starts, shapes, strict=True)]
        )
        self.tile_offsets = self.offset_cache.get_offsets([self.values])
        self.feedback = (
            Feedback(self.offset_cache.get_offsets([self.residuals]), 1.0, 0.5)
            if error_dtype
            else None
        )
        self._encoded: tuple[torch.Tensor, Analysis] | None = None

    def encode(self) -> None:
        """Encode `values`, and block until the packet is ready."""
        self._encoded = self.encoder.encode(
            self.batch, self.tile_offsets, self.feedback, self.rate_history
        )
        self._encoded[0][0].item()

    def decode(self) -> Analysis:
        """Decode the packet into `values`, block until that ends, and return the analysis."""
        assert self._encoded is not None
        packet, analysis = self._encoded
        validate_checksums(
            *decode_packets(self.encoder.codec, self.batch, packet, self.tile_offsets)[0].tolist()
        )
        return analysis

    def reset(self, values: torch.Tensor) -> None:
        """Restore `values`, and free the packet so that the next `encode` reuses its memory."""
        self._encoded = None
        self.values.copy_(values)


def check_round_trip(codec: LevelCodec, bits: float) -> RoundTripResult:
    """Encode and decode a sample with error feedback. Raise EngineError on a wrong result."""
    bits = max(bits, _MIN_BITS)
    with _convert_codec_errors(codec):
        trial = _Trial(Encoder(codec, bits, RELATIVE), ((256, 256),))
        original = trial.values.clone()
        trial.encode()
        analysis = trial.decode()
        error = original - trial.values
        snr_db = 10 * torch.log10(original.square().sum() / error.square().sum()).item()
        rank = analysis.encoded.headers[0, columns.RANK].item()
        prediction_rms = analysis.tile_statistics[0, columns.PREDICTION_RESIDUAL_RMS].item()
        residual_mismatch = (trial.residuals - error).abs().max().item()
    for is_valid, description in (
        (rank >= SAMPLE_RANK, f"a prediction of rank {rank}, not {SAMPLE_RANK}"),
        (
            prediction_rms < _MAX_PREDICTION_RMS,
            f"a prediction that leaves {prediction_rms:.3f}, not {SAMPLE_NOISE_STD}",
        ),
        (snr_db > _MIN_SNR_DB + _MIN_SNR_DB_PER_BIT * bits, f"{snr_db:.1f} dB"),
        (
            residual_mismatch < _MAX_RESIDUAL_MISMATCH,
            f"error feedback that is off by {residual_mismatch:.2g}",
        ),
    ):
        if not is_valid:
            raise EngineError(
                f"{describe_codec(codec)} returned wrong values on {codec.device} ({description}). "
                "Update PyTorch and the driver, or choose another codec or backend."
            )
    return RoundTripResult(8 * trial.batch.size / len(original), snr_db)


def measure_throughput(encoder: Encoder, shapes: Shapes) -> tuple[float, float]:
    """Return the values per second that are encoded and decoded, for a packet of `shapes`."""
    with _convert_codec_errors(encoder.codec):
        trial = _Trial(encoder, shapes)
        reset = functools.partial(trial.reset, trial.values.clone())
        # The warm-up opens encoders, fills the allocator and finds the rate. The device is not
        # synchronised, since that would also wait for a training step's other streams.
        encode_seconds, decode_seconds = time_stages(
            [trial.encode, trial.decode], device=None, prepare=reset, repeat_count=1
        )
    return len(trial.values) / encode_seconds, len(trial.values) / decode_seconds


@functools.cache
def compile_passes(encoder: Encoder, dtype: torch.dtype, error_dtype: torch.dtype | None) -> None:
    """Run each pass that a step may need for these dtypes, so that none compiles during training.

    On a GPU, most passes have one variant for vector-aligned tiles, and one for unaligned tiles.
    """
    passes = kernels.get_kernels(encoder.device)
    quant = QuantCodec(encoder.device)
    # The codec's own passes are the same for every dtype, and `check_round_trip` ran them.
    quant.max_rank = encoder.codec.max_rank
    encoder = replace(encoder, codec=quant)
    with _convert_codec_errors(quant):
        for width in (8, 7):
            trial = _Trial(encoder, ((2, width),), dtype, error_dtype)
            trial.encode()
            trial.decode()
            spans = Spans([(0, 2, width)], encoder.device)
            passes.copy_spans(
                spans, trial.tile_offsets, torch.empty_like(trial.values), to_buffer=True
            )
            _run_gradient_scan(trial)
            if trial.feedback:
                passes.flush_residuals(
                    trial.batch, trial.tile_offsets, trial.feedback, encoder.shaping
                )
                passes.measure_tiles(trial.batch, trial.feedback.residuals)
        if error_dtype == torch.bfloat16:
            passes.unpack_nibbles(
                passes.pack_nibbles(trial.residuals.new_zeros(columns.NIBBLE_BLOCK))
            )


def _run_gradient_scan(trial: _Trial) -> None:
    device = trial.encoder.device
    size = len(trial.values)
    passes = kernels.get_kernels(device)
    runs = Runs([(0, 0, size)], device)
    bitmaps = NonzeroBitmaps.zeros([(0, 1, size, 0, 1)], 1, 1 + size, 0, device)
    passes.mark_nonzeros(
        runs, TileOffsetCache([(0, 0, size, 1, 1)]).get_offsets([trial.values]), bitmaps, 0
    )
    passes.count_isolated_zeros(runs, bitmaps, None)


@contextmanager
def _convert_codec_errors(codec: LevelCodec) -> Iterator[None]:
    try:
        with use_codec_context(codec.device):
            yield
    except (EngineError, torch.OutOfMemoryError):
        raise
    except PacketError as error:
        raise EngineError(f"{describe_codec(codec)} cannot read its own packet: {error}") from error
    except Exception as error:  # Triton's errors share no narrower base.
        message = f"{describe_codec(codec)} does not run on {codec.device}: {error}."
        if codec.device.type == "cuda":
            message += " Triton needs a C compiler, and a GPU that it supports."
        else:
            message += (
                " Numba's cache may be corrupt or full: set NUMBA_CACHE_DIR to a new directory."
            )
        raise EngineError(message) from error
