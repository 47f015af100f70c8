"""One rank's statistics: bytes sent, compression error and time spent."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class LayerStats:
    """The statistics of one compressed parameter on one rank."""

    values: int
    """The number of values in the parameter."""
    relative_error: float
    """Like `Stats.relative_error`, for this parameter. It is 0 if this rank encoded none of it."""
    carried_error: float
    """Like `Stats.carried_error`, for this parameter."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One rank's statistics, from `stats()`. They are totals since set-up unless stated otherwise.

    Args:
        overall_ratio: How many times fewer bytes training sends, counting the framework's own
            weight gathers.
        engine: The backend and codec, such as `nvenc hevc`.
        steps: The number of steps, including those that a loss scaler skipped.
        compressed_steps: The steps that were compressed. The rest were not, before
            `start_step` or by the choice of `adaptive`.
        bytes_sent: Bytes of packets, padding included, and of uncompressed tensors. The network's
            own headers are not counted.
        bytes_received: Bytes received, counted in the same way.
        local_bytes_sent: Uncompressed bytes inside this rank's machine, in a job on several
            machines. No other field counts them.
        other_bytes_sent: Uncompressed bytes that ZeRO or FSDP2 sent, such as weight gathers.
        uncompressed_bytes: Bytes that plain ring collectives would have sent for the same tensors.
        bits_per_value: Bits per compressed value in each transfer. The target is `bits`.
        relative_error: RMS error over RMS size, of the gradients that this rank compressed in the
            latest step.
        carried_error: The norm of this rank's error-feedback residual, in units of the unscaled
            mean gradient.
        exact_fallbacks: The number of packets that quant encoded because the video encoder failed.
        encode_seconds: Time spent encoding.
        decode_seconds: Time spent decoding.
        transfer_seconds: Time spent waiting for the link and for other ranks. Encoding, decoding
            and transfers overlap.
        stall_seconds: With `local_steps`, the time for which training has waited for a sync.
        machines: With `local_steps`, the number of machines in the latest sync.
        drift: In that sync, the machines' RMS distance from the global weights, over those
            weights' norm.
        outer_step: How far the global weights moved, over that distance.
        outer_trust: The fraction of the full outer step that was applied. 0 is plain averaging.
        late_machine: A rank of the machine whose steps are slowest, or -1 if none is 10% slower
            than the median.
        layers: A `LayerStats` for each compressed parameter, by name.
    """

    overall_ratio: float = 1.0
    engine: str
    steps: int
    compressed_steps: int = 0
    bytes_sent: int
    bytes_received: int
    local_bytes_sent: int = 0
    other_bytes_sent: int = 0
    uncompressed_bytes: int
    bits_per_value: float
    relative_error: float
    carried_error: float
    exact_fallbacks: int
    encode_seconds: float
    decode_seconds: float
    transfer_seconds: float
    stall_seconds: float = 0.0
    machines: int = 0
    drift: float = 0.0
    outer_step: float = 0.0
    outer_trust: float = 0.0
    late_machine: int = -1
    layers: Mapping[str, LayerStats] = field(default_factory=dict, repr=False, hash=False)

    @property
    def compression_ratio(self) -> float:
        """Like `overall_ratio`, but only for the tensors that are passed to vcllm-comm."""
        return self.uncompressed_bytes / self.bytes_sent if self.bytes_sent else 1.0

    def as_dict(self, prefix: str = "", *, layers: bool = False) -> dict[str, float]:
        """Return the numbers as a flat dict, for a metrics logger.

        Args:
            prefix: Text to put before every key, such as `vcllm/`.
            layers: Whether to add each parameter's statistics, under keys such as
                `relative_error/head.weight`.
        """
        names = [
            stats_field.name
            for stats_field in fields(self)
            if stats_field.name not in ("engine", "layers")
        ]
        numbers = {name: getattr(self, name) for name in (*names, "compression_ratio")}
        if layers:
            for layer, layer_stats in self.layers.items():
                numbers |= {f"{name}/{layer}": value for name, value in asdict(layer_stats).items()}
        return {prefix + name: value for name, value in numbers.items()}


class Counters:
    """Named running totals. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)

    def __getitem__(self, name: str) -> float:
        with self._lock:
            return self._totals[name]

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def merge_with(self, others: Sequence["Counters"]) -> "Counters":
        """Return the sum of these counters and `others`. Shared step counts are not summed."""
        total = Counters()
        for counters in (self, *others):
            with counters._lock:
                total.add(**counters._totals)
        total._totals.update({name: self[name] for name in ("steps", "compressed_steps")})
        return total

    def to_stats(
        self,
        engine: str,
        relative_error: float,
        carried_error: float = 0.0,
        layers: Mapping[str, LayerStats] | None = None,
    ) -> Stats:
        other_bytes = self["other_bytes_sent"]
        baseline_bytes = self["uncompressed_bytes"] + self["second_leg_bytes"] + other_bytes
        return Stats(
            overall_ratio=baseline_bytes / (self["bytes_sent"] + other_bytes)
            if self["bytes_sent"]
            else 1.0,
            other_bytes_sent=round(other_bytes),
            engine=engine,
            steps=int(self["steps"]),
            compressed_steps=int(self["compressed_steps"]),
            bytes_sent=round(self["bytes_sent"]),
            bytes_received=round(self["bytes_received"]),
            local_bytes_sent=round(self["local_bytes_sent"]),
            uncompressed_bytes=round(self["uncompressed_bytes"]),
            bits_per_value=8 * self["packet_bytes"] / max(1, self["values_encoded"]),
            relative_error=relative_error,
            carried_error=carried_error,
            exact_fallbacks=int(self["exact_fallbacks"]),
            encode_seconds=self["encode_seconds"],
            decode_seconds=self["decode_seconds"],
            transfer_seconds=self["transfer_seconds"],
            stall_seconds=self["stall_seconds"],
            layers=layers or {},
        )

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.add(**{f"{stage}_seconds": time.perf_counter() - start_time})
