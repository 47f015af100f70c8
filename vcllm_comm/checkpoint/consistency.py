"""Checks that all ranks save, load or start from the same run and step."""

import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..errors import StateError
from ..network.reports import Report, gather_reports
from ..network.transport import Transport
from .reading import report_corruption
from .state import RankState

COPY_ADVICE = "Copy any one machine's whole checkpoint to the others, and load it on every rank."


@contextmanager
def gather_state_reports(
    transport: Transport | None, is_loading: bool, advice: str = ""
) -> Iterator[tuple[Report, list[Report]]]:
    """Yield this rank's report to fill, and a list that holds every rank's after the block.

    As with `gather_reports`, every rank raises StateError if the block fails on any. All also raise
    if only some are loading, or if their reports have different values of `run_and_step`.
    """

    def create_error(causes: str) -> StateError:
        return StateError(f"{causes} {advice}".rstrip())

    with gather_reports(transport, create_error) as reports, report_corruption():
        reports.local.update(host=socket.gethostname(), is_loading=is_loading)
        yield reports.local, reports.all

    loading = [report for report in reports.all if report["is_loading"]]
    not_loading = [report for report in reports.all if not report["is_loading"]]
    if loading and not_loading:
        raise StateError(
            f"A checkpoint was loaded on {describe_machines(loading)}, and none on "
            f"{describe_machines(not_loading)}. {COPY_ADVICE}"
        )
    by_run_and_step = defaultdict(list)
    for report in reports.all:
        if report.get("run_and_step"):
            by_run_and_step[report["run_and_step"]].append(report)
    if len(by_run_and_step) > 1:
        listing = "; ".join(
            f"{run_and_step} on {describe_machines(matching)}"
            for run_and_step, matching in by_run_and_step.items()
        )
        raise StateError(f"The states are from different steps or runs: {listing}. {COPY_ADVICE}")


def describe_run_and_step(states: Sequence[RankState]) -> str | None:
    """Name the one run and step that `states` are from, or raise."""
    descriptions = {f"step {state.step} of run {state.run or 'without an id'}" for state in states}
    if len(descriptions) > 1:
        raise StateError(
            f"The states are from different steps or runs: {sorted(descriptions)}. {COPY_ADVICE}"
        )
    return next(iter(descriptions), None)


def describe_machines(reports: Sequence[Report]) -> str:
    """Name the reports' machines, as in `alpha (ranks 0, 1) and beta (rank 2)`."""
    by_host = defaultdict(list)
    for report in reports:
        by_host[report["host"]].append(str(report["rank"]))
    return " and ".join(
        f"{host} (rank{'s' * (len(ranks) > 1)} {', '.join(ranks)})"
        for host, ranks in by_host.items()
    )
