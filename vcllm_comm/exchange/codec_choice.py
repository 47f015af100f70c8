"""`codec="auto"`: chooses between video and quant, by timing both on this model and link."""

import _thread
import logging
import math
import time
import weakref
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import torch

from ..codec import matrices
from ..codec.encoder import RELATIVE, Encoder
from ..codec.engines import probe
from ..codec.engines.base import LevelCodec, describe_codec
from ..codec.engines.select import find_working_codecs
from ..config import Config
from ..errors import ConfigError, EngineError
from ..kernels.batch import Shapes
from ..network import control
from ..network.reports import format_by_rank
from ..network.transport import Transport
from .plan import TensorSpec, select_compressed_specs

logger = logging.getLogger("vcllm_comm")

QUANT, ANY_VIDEO = "quant", "video"
_RETAINING_CHOICES: "weakref.WeakSet[CodecChoice]" = weakref.WeakSet()
# Bounds on the value count of an engine's timing run. The upper bound's key is whether the engine
# is quant on a GPU, which needs a large batch to reach full throughput.
_MIN_TIMED_VALUES = 1 << 19
_MAX_TIMED_VALUES = {False: 1 << 21, True: 1 << 26}
# Set-up has no input batch with which to time a step. Forward and backward take at least this
# multiple of quant's time to encode and decode the whole model.
_STEP_TO_QUANT_RATIO = 2.0
# With local_steps=1, encoding overlaps the transfer only in part, so the transfer must take this
# multiple of the time that video adds over quant.
_LINK_TO_DELAY_RATIO = 4.0
# A shorter transfer time may be measurement noise. This is also the duration of a link probe at the
# bandwidth at which the transfer just hides video's encoding time.
_MIN_LINK_SECONDS = 0.1


class Timings(NamedTuple):
    """Seconds for one exchange of the whole model, on the slowest rank."""

    video_seconds: float
    quant_seconds: float
    step_seconds: float
    """A lower bound on the duration of a training step."""


def compute_required_link_seconds(timings: Timings, local_steps: int) -> float:
    """Returns the minimum transfer time that hides video's cost, or 0 if no link is too fast."""
    if (
        timings.video_seconds <= timings.quant_seconds
        or timings.video_seconds <= (local_steps - 1) * timings.step_seconds
    ):
        return 0.0
    required_seconds = (
        timings.video_seconds
        if local_steps > 1
        else _LINK_TO_DELAY_RATIO * (timings.video_seconds - timings.quant_seconds)
    )
    return max(required_seconds, _MIN_LINK_SECONDS)


class CodecChoice:
    """The codec that a job's ranks use.

    Construct it inside `validate_on_all_ranks`, and then call `select_codec`.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config = config
        self.available_codecs, self._unavailable_reason = find_working_codecs(
            config.backend, config.codec, device, config.bits
        )
        """This rank's codecs, video first. After `select_codec`, only those that all ranks have."""
        self.codec: LevelCodec = next(iter(self.available_codecs.values()))
        self._is_selected = config.codec != "auto"

    def select_codec(self, specs: Sequence[TensorSpec], transport: Transport) -> None:
        """Chooses the codec for exchanging `specs`, once. Every rank must call this."""
        if self._is_selected:
            return
        with transport.exclude_from_stats():
            reports = control.all_gather_json(
                transport, [[*self.available_codecs], self._unavailable_reason]
            )
            self.available_codecs = {
                name: codec
                for name, codec in self.available_codecs.items()
                if all(name in names for names, _ in reports)
            }
            if not self.available_codecs:
                codecs_by_rank = format_by_rank([" or ".join(names) for names, _ in reports])
                raise ConfigError(f"The ranks share no codec ({codecs_by_rank}). Remove backend.")
            if len(self.available_codecs) > 1:
                name, reason = self._select_by_timing(
                    select_compressed_specs(specs, self._config.exclude), transport
                )
            else:
                (name,) = self.available_codecs
                unavailable_reason = next(
                    (unavailable_reason for _, unavailable_reason in reports if unavailable_reason),
                    "",
                )
                reason = f"it is the only codec that every rank has. {unavailable_reason}".rstrip(
                    ". "
                )
        self._set_codec(name)
        self._is_selected = True
        if transport.global_rank == 0:
            logger.info("auto selects %s, because %s.", describe_codec(self.codec), reason)

    def restore_codec(self, name: str | None) -> bool:
        """Selects a checkpoint's codec `name` if it is available. Returns whether it is in use."""
        if name == ANY_VIDEO:
            name = next(
                (candidate for candidate in self.available_codecs if candidate != QUANT), None
            )
        if name in self.available_codecs and name != self.codec.name:
            logger.info(
                "auto selects %s, as the saved run did.",
                describe_codec(self.available_codecs[name]),
            )
            self._set_codec(name)
        return name == self.codec.name

    def retain_sessions(self) -> None:
        """Keeps the codecs' sessions open until every choice using them is closed or freed."""
        _RETAINING_CHOICES.add(self)
        # The garbage collector may run on a thread that holds a codec's lock, so the finalizer
        # closes the codecs on a new thread.
        codecs = [codec for codec in self.available_codecs.values() if codec.waits_for_host]
        if codecs:
            finalizer = weakref.finalize(
                self, _thread.start_new_thread, _close_unretained_codecs, (codecs,)
            )
            finalizer.atexit = False

    def close(self) -> None:
        _RETAINING_CHOICES.discard(self)
        _close_unretained_codecs([*self.available_codecs.values()])

    def _set_codec(self, name: str) -> None:
        if name != self.codec.name:
            # Encoder sessions are limited, and a closed codec reopens them on its next use.
            self.codec.close()
        self.codec = self.available_codecs[name]

    def _select_by_timing(
        self, specs: Sequence[TensorSpec], transport: Transport
    ) -> tuple[str, str]:
        if not specs:
            return QUANT, "nothing is compressed"
        video_name = next(iter(self.available_codecs))
        config = self._config
        value_count = sum(spec.size for spec in specs)
        machines, rank = transport.machines, transport.rank
        encoded_count = (
            value_count * len(machines.get_delegated_owners(rank)) / transport.world_size
        )
        decoded_count = value_count * 2 * (machines.count - 1) / transport.world_size
        seconds_per_value = [
            self._measure_seconds_per_value(codec, specs)
            for codec in self.available_codecs.values()
        ]
        estimates = [
            encode_seconds * encoded_count + decode_seconds * decoded_count
            for encode_seconds, decode_seconds in seconds_per_value
        ]
        estimates.append(_STEP_TO_QUANT_RATIO * sum(seconds_per_value[-1]) * value_count)
        timings = Timings(
            *map(max, zip(*control.all_gather_json(transport, estimates), strict=True))
        )

        summary = (
            f"{video_name} takes {timings.video_seconds:.2g} s to compress, and quant "
            f"{timings.quant_seconds:.2g} s"
        )
        required_seconds = compute_required_link_seconds(timings, config.local_steps)
        if not required_seconds:
            return video_name, f"it keeps up on any link: {summary}"
        shard_bytes = value_count * config.bits / 8 / transport.world_size
        link_seconds = (
            _measure_link_seconds(transport, shard_bytes, required_seconds)
            if math.isfinite(required_seconds)
            else 0.0
        )
        summary += f", and the link takes {link_seconds:.2g} s"
        if link_seconds >= required_seconds:
            return video_name, f"it keeps up with the link: {summary}"
        return QUANT, f"video would slow the step: {summary}"

    def _measure_seconds_per_value(
        self, codec: LevelCodec, specs: Sequence[TensorSpec]
    ) -> list[float]:
        max_values = _MAX_TIMED_VALUES[codec.device.type == "cuda" and not codec.waits_for_host]
        try:
            speeds = probe.measure_throughput(
                Encoder(codec, self._config.bits, RELATIVE), _sample_tile_shapes(specs, max_values)
            )
        except (EngineError, torch.OutOfMemoryError) as error:
            # Raising on only this rank would leave the others blocked in the timings' all-gather.
            logger.warning("%s could not be timed. %s", describe_codec(codec), error)
            return [1.0 if codec.waits_for_host else 0.0] * 2
        return [1 / speed for speed in speeds]


def _close_unretained_codecs(codecs: Sequence[LevelCodec]) -> None:
    for codec in codecs:
        if not any(codec in choice.available_codecs.values() for choice in [*_RETAINING_CHOICES]):
            codec.close()


def _sample_tile_shapes(specs: Sequence[TensorSpec], max_values: int) -> Shapes:
    """Returns the shapes of a sample of the model's tiles, of up to about `max_values` values."""
    regions = [region for spec in specs for region in matrices.split_into_tiles(spec.shape)]
    value_count = sum(region.size for region in regions)
    shapes = []
    remaining_count = max(_MIN_TIMED_VALUES, min(max_values, value_count))
    stride = math.ceil(value_count / remaining_count)
    for region in cycle(sorted(regions, key=lambda region: region.size)[::-stride]):
        shapes.append(region.shape)
        remaining_count -= region.memory_cost
        if remaining_count <= 0:
            break
    return tuple(shapes)


def _measure_link_seconds(
    transport: Transport, shard_bytes: float, required_seconds: float
) -> float:
    """Returns the time that reduce-scatter and all-gather spend on the link, excluding latency.

    Only a fraction of `shard_bytes` is sent, sized so that a probe takes about `_MIN_LINK_SECONDS`
    if the full transfer takes `required_seconds`.
    """
    machines, rank = transport.machines, transport.rank
    fraction = min(1 / 4, _MIN_LINK_SECONDS / required_seconds)
    durations = []
    # The 1-byte probe measures latency. The next two are discarded: they grow TCP's window, and
    # exhaust any burst allowance of the link.
    for probe_bytes in (1, *[math.ceil(2 * fraction * shard_bytes)] * 4):
        outgoing = {
            owner: probe_bytes for owner in machines.get_delegated_owners(rank) if owner != rank
        }
        data = torch.zeros(probe_bytes * len(outgoing), dtype=torch.uint8, device=transport.device)
        start_time = time.perf_counter()
        wait = transport.start_all_to_all(
            data, outgoing, dict.fromkeys(machines.get_delegates(rank), probe_bytes)
        )
        wait()
        control.all_gather_int(transport, 0)
        durations.append(time.perf_counter() - start_time)
    link_seconds = max(0.0, min(durations[3:]) - durations[0]) / fraction
    return min(control.all_gather_json(transport, link_seconds))
