"""Derives the recommendation of `bench` from its timings."""

import json
from dataclasses import dataclass
from typing import Any

from ..config import Config

# On gloo, the reduce-scatter, all-gather and step status take one round trip each. NCCL takes
# fewer.
ROUND_TRIPS_PER_EXCHANGE = 3
_MIN_NONADAPTIVE_SPEEDUP = 1.25
_LOCAL_STEPS = 10
# `local_steps` may need more steps to reach a loss, so each step must be this many times faster.
_MIN_LOCAL_STEPS_SPEEDUP = 1.5
_ROUND_TRIPS_PER_SYNC = 2.5

Advice = tuple[str, dict[str, Any] | None]
"""The advice as text, and the settings to use, or None if the advice is not to compress."""


@dataclass(frozen=True)
class Timing:
    """One result. The field names are keys in the output of `bench --json`."""

    name: str
    seconds: float
    """The time for one exchange of all the parameters."""
    config: dict[str, Any] | None = None
    values_a_second: float | None = None
    """One rank's codec throughput, counting both encoding and decoding."""


def recommend_config(
    timings: list[Timing],
    step_seconds: float | None,
    round_trip_seconds: float = 0,
    parameter_count: float = 0,
) -> Advice:
    """Return the advice for `timings`, whose first two items are fp32 and fp16."""
    fp32, fp16, *compressed_timings = timings
    if not compressed_timings:
        return "No engine works on every rank. Run `vcllm-comm doctor` on each machine.", None
    best = min(compressed_timings, key=lambda timing: timing.seconds)
    text, config = _recommend_every_step_config(fp32, fp16, best, step_seconds)
    if step_seconds is None:
        return f"{text} Pass --step-seconds to learn whether local_steps would be better.", config

    every_step_seconds = step_seconds + min(fp32.seconds, fp16.seconds, best.seconds)
    local_step_seconds = _estimate_local_step_seconds(
        best, step_seconds, round_trip_seconds, parameter_count
    )
    if every_step_seconds < _MIN_LOCAL_STEPS_SPEEDUP * local_step_seconds:
        return text, config
    config = (best.config or {}) | {"local_steps": _LOCAL_STEPS}
    return (
        f"Turn vcllm-comm on, with {json.dumps(config)} and optimizer=optimizer. A step would take "
        f"about {local_step_seconds:.3g} s, against {every_step_seconds:.3g} s for the quickest "
        "way to send in every step. The loss after as many steps may be a few per cent higher.",
        config,
    )


def _recommend_every_step_config(
    fp32: Timing, fp16: Timing, best: Timing, step_seconds: float | None
) -> Advice:
    compute_seconds = step_seconds or 0
    fp32_speedup, fp16_speedup = (
        (compute_seconds + timing.seconds) / (compute_seconds + best.seconds)
        for timing in (fp32, fp16)
    )
    ratios = (
        f"With {best.name}, {'a step' if step_seconds else 'the all-reduce'} would run at "
        f"{fp32_speedup:.2f}x the speed of fp32 and {fp16_speedup:.2f}x that of fp16, "
        "if nothing overlapped."
    )
    if max(fp32_speedup, fp16_speedup) <= 1:
        return f"Leave vcllm-comm off. {ratios}", None
    if fp16_speedup <= 1:
        return f"Leave vcllm-comm off, and send fp16 or bf16. {ratios}", None
    assert best.config is not None
    # Overlap with backward may reverse a small speedup, so let `adaptive` measure it in training.
    config = best.config | ({} if fp16_speedup >= _MIN_NONADAPTIVE_SPEEDUP else {"adaptive": True})
    return f"Turn vcllm-comm on, with {json.dumps(config)}. {ratios}", config


def _estimate_local_step_seconds(
    best: Timing, compute_seconds: float, round_trip_seconds: float, parameter_count: float
) -> float:
    """Estimate a step's time under `local_steps`. Transfers overlap it, but encoding may not."""
    codec_seconds = parameter_count / best.values_a_second if best.values_a_second else 0
    sync_count = _LOCAL_STEPS // Config.sync_delay
    background_seconds = best.seconds + sync_count * _ROUND_TRIPS_PER_SYNC * round_trip_seconds
    return max(compute_seconds + codec_seconds / _LOCAL_STEPS, background_seconds / _LOCAL_STEPS)
