"""Writes result rows as Markdown tables and plots. Only plots need a third-party package."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

_PANELS_PER_ROW = 3


class Plot(NamedTuple):
    x_label: str
    """The x axis is logarithmic."""
    y_label: str
    panels: Mapping[str, Mapping[str, Sequence[tuple[float, float]]]]
    """The (x, y) points, by panel title and then by series label."""


def filter_rows(rows: Iterable[Row], **fields: Any) -> list[Row]:
    return [row for row in rows if fields.items() <= row.items()]


def group_rows(rows: Iterable[Row], *names: str) -> list[list[Row]]:
    """Group `rows` by the fields `names`, in order of first occurrence."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        # The key is a string because a field may be a dict, which is not hashable.
        groups.setdefault(repr([row.get(name) for name in names]), []).append(row)
    return list(groups.values())


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], label_count: int = 1
) -> str:
    """Format a Markdown table. The columns after the first `label_count` are right-aligned."""
    rule = "|" + "---|" * label_count + "--:|" * (len(header) - label_count)
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([first, rule, *others])


def write_report(results_path: Path, tables: Mapping[str, str], plot: Plot) -> None:
    """Print `tables` under their titles, and write a .md and a .png beside `results_path`."""
    markdown = "\n".join(f"### {title}\n\n{table}\n" for title, table in tables.items())
    results_path.with_suffix(".md").write_text(markdown)
    if plot.panels:
        _write_plot(results_path.with_suffix(".png"), plot)
    print(f"\n{markdown}\nWritten to {results_path.parent}.")


def _write_plot(path: Path, plot: Plot) -> None:
    from matplotlib.figure import Figure

    row_count = math.ceil(len(plot.panels) / _PANELS_PER_ROW)
    column_count = math.ceil(len(plot.panels) / row_count)
    figure = Figure(figsize=(7 * column_count, 4.5 * row_count), layout="constrained")
    for number, (title, series) in enumerate(plot.panels.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, number)
        for index, (label, points) in enumerate(series.items()):
            # Matplotlib's colours repeat after ten series.
            axes.plot(*zip(*points, strict=True), marker="os^"[index // 10 % 3], label=label)
        axes.set(title=title, xlabel=plot.x_label, ylabel=plot.y_label, xscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)
