"""Checks that every rank has the same settings, values or tensors."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch

from ..config import Config
from ..errors import ConfigError, EngineError
from . import control
from .reports import Report, format_by_rank, gather_reports
from .transport import Transport

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Checksums = Callable[[Iterable[torch.Tensor]], list[int]]


@contextmanager
def validate_on_all_ranks(transport: Transport) -> Iterator[dict[str, Any]]:
    """Wrap a rank's set-up, so that all ranks raise if any fails or their settings differ.

    The block fills the yielded dict with the settings that must be equal on every rank.
    """

    def create_error(causes: str) -> Exception:
        is_engine_error = any(report.get("is_engine_error") for report in reports.all)
        error_type = EngineError if is_engine_error else ConfigError
        return reports.local_error or error_type(f"Set-up failed on another rank. {causes}")

    with gather_reports(transport, create_error) as reports:
        settings: dict[str, Any] = {}
        try:
            yield settings
        except EngineError:
            reports.local["is_engine_error"] = True
            raise
        reports.local["settings"] = settings
    # Shards hold different tensors, so only the fields of Config must be equal between them.
    reports_by_shard = defaultdict(list)
    for report in reports.all:
        reports_by_shard[report["shard"]].append(report)
    for replicas in reports_by_shard.values():
        _require_equal_settings(replicas)
    _require_equal_settings(reports.all, [field.name for field in fields(Config)])


def _describe_differences(settings_by_rank: Sequence[Report], ranks: Sequence[int] = ()) -> str:
    differences = []
    for name in dict.fromkeys(name for settings in settings_by_rank for name in settings):
        values = [json.dumps(settings.get(name)) for settings in settings_by_rank]
        if len(set(values)) > 1:
            differences.append(f"{name} differs ({format_by_rank(values, ranks)})")
    return (
        f"The ranks disagree: {', and '.join(differences)}. Give every rank the same settings "
        "and tensors."
    )


def compute_digest(value: Any) -> int:
    text = json.dumps(value, sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def is_equal_on_all_ranks(transport: Transport, value: Any) -> bool:
    """Return whether every rank has an equal `value`. Every rank must call this."""
    return len(set(control.all_gather_int(transport, compute_digest(value)))) == 1


def compute_checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return a checksum for each tensor: a wrapping sum of its bits, the same on any device."""
    reals = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors)
    patterns = (tensor.view(_INTEGER_DTYPES[tensor.itemsize]) for tensor in reals)
    sums = [pattern.sum(dtype=pattern.dtype).long() for pattern in patterns]
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def find_differing_tensors(
    transport: Transport,
    tensors: Mapping[str, torch.Tensor],
    checksums: Checksums = compute_checksums,
) -> dict[str, torch.Tensor]:
    """Return the tensors that are not equal on all ranks. Every rank must call this."""
    if not tensors:
        return {}
    local_checksums = checksums(tensors.values())
    if is_equal_on_all_ranks(transport, local_checksums):
        return {}
    texts = control.all_gather_text(transport, json.dumps(local_checksums))
    by_name = zip(tensors, *map(json.loads, texts), strict=True)
    return {name: tensors[name] for name, *by_rank in by_name if len(set(by_rank)) > 1}


def _require_equal_settings(reports: Sequence[Report], names: Sequence[str] = ()) -> None:
    """Compare the settings in `names`, or else all of them."""
    settings_by_rank = [report["settings"] for report in reports]
    if names:
        settings_by_rank = [{name: s.get(name) for name in names} for s in settings_by_rank]
    if any(settings != settings_by_rank[0] for settings in settings_by_rank):
        ranks = [report["rank"] for report in reports]
        raise ConfigError(_describe_differences(settings_by_rank, ranks))
