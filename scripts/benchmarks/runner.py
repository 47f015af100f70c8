"""Runs a benchmark's cases on ranks, and stores each result so that a stopped run can resume."""

import argparse
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from support.network import Network
from support.ranks import RankError, run_ranks
from support.workloads.language import read_text

from .report import Row, filter_rows


class Case(NamedTuple):
    key: Row
    """The fields that identify the case. They are stored in each of its rows."""
    measure: Callable[[bytes], list[Row]]
    """Takes the training text, and returns the measured fields of each row."""


class Runner:
    """Holds the `rows` of the JSON file at `path`, which is rewritten after each case."""

    def __init__(self, path: Path, text_path: Path | None) -> None:
        self.path = path
        self.rows: list[Row] = []
        self._text = read_text(text_path)
        self._text_digest = hashlib.sha256(self._text).hexdigest()
        if path.exists():
            stored = json.loads(path.read_text())
            if stored["text_sha256"] != self._text_digest:
                raise SystemExit(f"{path} is from another text. Pass that text, or another --out.")
            self.rows = stored["runs"]

    def run_cases(self, cases: Iterable[Case]) -> list[Row]:
        """Measure each case that has no stored row, and return the rows of all `cases`."""
        rows = []
        for key, measure in cases:
            if not filter_rows(self.rows, **key):
                print(*key.values(), end=" ... ", flush=True)
                started = time.monotonic()
                self.rows += [key | fields for fields in measure(self._text)]
                self._save()
                print(f"{time.monotonic() - started:.0f} s", flush=True)
            rows += filter_rows(self.rows, **key)
        return rows

    def _save(self) -> None:
        lines = ",\n".join(map(json.dumps, self.rows))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.path.with_suffix(".tmp")
        temporary.write_text(f'{{"text_sha256": "{self._text_digest}", "runs": [\n{lines}\n]}}\n')
        temporary.replace(self.path)


def run_isolated[T](
    function: Callable[..., T], rank_count: int, *args: Any, network: Network | None = None
) -> T:
    """Run `function(*args)` on ranks in a private network namespace. Return rank 0's result."""
    try:
        return run_ranks(function, rank_count, *args, isolated=True, network=network)[0]
    except RankError as error:
        raise SystemExit(f"failed\n{error}") from None


def create_parser(description: str | None, has_output: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    if has_output:
        parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    return parser


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
