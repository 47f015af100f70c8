"""`gather_reports`: how one rank's error reaches every rank, outside a training step."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from . import control
from .transport import Transport

Report = dict[str, Any]


@dataclass
class Reports:
    local: Report = field(default_factory=dict)
    """This rank's report, which the block fills with JSON values."""
    all: list[Report] = field(default_factory=list)
    """After the block: every rank's report, by global rank, with its `rank` and `shard` added."""
    local_error: Exception | None = None


@contextmanager
def gather_reports(
    transport: Transport | None, create_error: Callable[[str], Exception]
) -> Iterator[Reports]:
    """Run a block on every rank, so that all ranks raise or none does.

    If the block fails on any rank, each raises `create_error(text)`, where `text` lists the errors
    by rank. Equal reports cost one 8-byte collective. With no `transport`, nothing is sent, and
    the block's error propagates unchanged.
    """
    reports = Reports()
    try:
        yield reports
    except Exception as error:
        if transport is None:
            raise
        reports.local_error = error
        reports.local["error"] = str(error) or repr(error)
    if transport is None:
        reports.all.append(reports.local)
        return
    with transport.exclude_from_stats():
        reports.all += _all_gather_reports(transport, reports.local)
    messages = [report.get("error", "") for report in reports.all]
    if text := format_by_rank(messages, [report["rank"] for report in reports.all]):
        if (new_error := create_error(text)) is reports.local_error:
            raise new_error
        raise new_error from reports.local_error


def format_by_rank(texts: Sequence[str], ranks: Sequence[int] = ()) -> str:
    """Format the non-empty `texts` as `rank 0: a; ranks 1, 2: b`. `ranks` defaults to 0, 1, ..."""
    ranks_by_text = defaultdict(list)
    for rank, text in zip(ranks or range(len(texts)), texts, strict=True):
        if text:
            ranks_by_text[text].append(str(rank))
    return "; ".join(
        f"rank{'s' * (len(labels) > 1)} {', '.join(labels)}: {text}"
        for text, labels in ranks_by_text.items()
    )


def _all_gather_reports(transport: Transport, report: Report) -> list[Report]:
    """Add the ranks on arrival, so that equal reports stay equal on the wire."""
    shards = transport.shard_transport
    texts = control.all_gather_text(transport, json.dumps(report))
    reports = [
        json.loads(text) | {"rank": rank, "shard": shards.rank if shards else 0}
        for rank, text in zip(transport.global_ranks, texts, strict=True)
    ]
    if shards:
        reports = [item for group in control.all_gather_json(shards, reports) for item in group]
    return sorted(reports, key=lambda item: item["rank"])
