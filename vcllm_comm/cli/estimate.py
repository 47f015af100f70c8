"""`bench` for a described cluster: codecs are timed locally, and transfer times are computed."""

import torch

from ..codec.encoder import RELATIVE, Encoder
from ..codec.engines import probe
from ..codec.engines.base import describe_codec
from ..codec.engines.select import find_working_codecs
from ..config import Config
from .advice import ROUND_TRIPS_PER_EXCHANGE, Timing

_SAMPLE_SHAPES = ((1024, 1024),) * 4
# TCP's and Ethernet's headers take this fraction of a link's bandwidth.
_HEADER_FRACTION = 0.05


def estimate_timings(
    config: Config,
    parameter_count: float,
    machine_count: int,
    megabits: float,
    round_trip_seconds: float,
) -> list[Timing]:
    """Return the times of an all-reduce in fp32, in fp16 and with each engine of this machine."""
    remote_fraction = (machine_count - 1) / machine_count

    def compute_transfer_seconds(bits: float) -> float:
        return (
            2 * remote_fraction * parameter_count * bits / (1e6 * megabits * (1 - _HEADER_FRACTION))
        )

    # A ring all-reduce has 2(N - 1) hops, and each takes half a round trip.
    ring_latency = (machine_count - 1) * round_trip_seconds
    timings = [
        Timing(f"Uncompressed, fp{bits}", compute_transfer_seconds(bits) + ring_latency)
        for bits in (32, 16)
    ]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.empty(0, device=device).device
    codecs, _ = find_working_codecs(config.backend, config.codec, device, config.bits)
    for name, codec in codecs.items():
        encode_speed, decode_speed = probe.measure_throughput(
            Encoder(codec, config.bits, RELATIVE), _SAMPLE_SHAPES
        )
        codec_seconds = parameter_count * (1 / encode_speed + 2 * remote_fraction / decode_speed)
        seconds = (
            codec_seconds
            + compute_transfer_seconds(config.bits)
            + ROUND_TRIPS_PER_EXCHANGE * round_trip_seconds
        )
        settings = {"bits": config.bits, "codec": name}
        timings.append(
            Timing(describe_codec(codec), seconds, settings, parameter_count / codec_seconds)
        )
    return timings
