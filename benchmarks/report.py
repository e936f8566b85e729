"""Results as Markdown tables and as a chart."""

import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""One line of a table, by column title. None is a figure that does not apply."""

MIB = 1 << 20


def median(repeats: Sequence[list[Row]]) -> list[Row]:
    """The median of each figure over repeats of one table. Words are the first repeat's."""

    def middle(values: list[Any]) -> Any:
        figures = all(isinstance(value, int | float) for value in values)
        return statistics.median(values) if figures else values[0]

    return [
        {title: middle([row[title] for row in rows]) for title in rows[0]}
        for rows in zip(*repeats, strict=True)
    ]


def line(row: Row) -> str:
    return "; ".join(f"{title} {_cell(value)}" for title, value in row.items() if value is not None)


def markdown(title: str, note: str, rows: list[Row], tables: Sequence[Sequence[str]] | None) -> str:
    """A section. `tables` gives the columns of each table, where one would be too wide."""
    tables = tables or [list(dict.fromkeys(column for row in rows for column in row))]
    blocks = [f"## {title}", textwrap.fill(note, 100), *(_table(rows, each) for each in tables)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def chart(by_workload: dict[str, float], path: Path) -> None:
    """Draw h5prefetch's rate against the best peer's, on a white card that suits dark pages too."""
    import matplotlib
    from matplotlib.figure import Figure

    names, ratios = zip(*sorted(by_workload.items(), key=lambda item: item[1]), strict=True)
    style = {"font.size": 11, "svg.fonttype": "none", "svg.hashsalt": "h5prefetch"}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(7.5, 1.3 + 0.26 * len(names)), layout="constrained")
        axes = figure.subplots()
        # Bars grow from 1, so a loss points the other way.
        lengths = [ratio - 1 for ratio in ratios]
        axes.barh(names, lengths, left=1, height=0.62, color="#2a6fb0", zorder=2)
        for place, ratio in enumerate(ratios):
            axes.text(max(ratio, 1) * 1.08, place, _times(ratio), va="center")
        axes.set(xscale="log", xlim=(min(1, min(ratios) / 1.2), max(*ratios, 4) * 2.5))
        axes.set_title("Shuffled samples a second, against the best other loader timed", loc="left")
        axes.set_xlabel("Memory for a quarter of the data; logarithmic scale", color="#555555")
        axes.xaxis.set_major_formatter(lambda value, _: _times(value))
        axes.axvline(1, color="#333333", linewidth=1.2, zorder=3)
        axes.grid(axis="x", color="#e2e2e2")
        axes.minorticks_off()
        axes.tick_params(length=0, pad=6)
        axes.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _times(ratio: float) -> str:
    digits = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"
    return digits + "\N{MULTIPLICATION SIGN}"


def _table(rows: list[Row], titles: Sequence[str]) -> str:
    rows = [row for row in rows if row.keys() & set(titles[1:])]
    titles = [title for title in titles if any(title in row for row in rows)]
    columns = [_column(title, [row.get(title) for row in rows]) for title in titles]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def _column(title: str, values: list[Any]) -> list[str]:
    cells = [title, *map(_cell, values)]
    width = max(4, *map(len, cells))
    if any(isinstance(value, str) for value in values):
        padded, rule = [cell.ljust(width) for cell in cells], "-" * width
    else:
        padded, rule = [cell.rjust(width) for cell in cells], ":".rjust(width, "-")
    return [padded[0], rule, *padded[1:]]


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int):
        return f"{value:,}"
    if abs(value) >= 1e6:
        return f"{value / 1e6:,.1f} M"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
