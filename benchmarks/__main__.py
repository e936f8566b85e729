"""Time h5prefetch beside its peers, and print Markdown tables."""

import argparse
import compileall
import contextlib
import inspect
import json
import re
import resource
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

import h5prefetch
from benchmarks import (
    cluster,
    conventions,
    disk,
    dropin,
    hot_path,
    remote,
    report,
    scaling,
    storage,
    tables,
    throughput,
    training,
)
from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.timing import CORES
from benchmarks.workloads import LAYOUTS, NAMES
from h5prefetch.errors import Error

Section = Callable[[Options], Iterator[Row]]

SECTIONS: dict[str, Section] = {
    section.__name__: section
    for section in (
        throughput.shuffle,
        throughput.layouts,
        tables.members,
        conventions.cells,
        conventions.coordinates,
        disk.disk,
        disk.uncached,
        disk.converted,
        disk.ratio,
        cluster.cluster,
        cluster.mounts,
        dropin.dropin,
        dropin.dropin_slow,
        dropin.dropin_layouts,
        dropin.dropin_chunks,
        throughput.cached,
        storage.storage,
        storage.beyond,
        remote.remote,
        training.cost,
        training.start,
        training.paced,
        training.chunks,
        training.mixing,
        scaling.sharing,
        scaling.growth,
        scaling.many,
        hot_path.serial,
        hot_path.size,
        hot_path.casts,
        hot_path.inflater,
    )
}


def main() -> None:
    args = _arguments()
    if args.results:
        results = json.loads(args.results.read_text())
        for name, rows in results["sections"].items():
            print(_tables(name, rows))
    else:
        results = _measure(args)
    if args.chart:
        if not (ratios := _ratios(results["sections"])):
            sys.exit("there are no ratios to draw: --chart needs --shuffle or --layouts, and peers")
        report.chart(ratios, args.chart)


def _ratios(sections: dict[str, list[Row]]) -> dict[str, float]:
    """Against the best peer, by workload."""
    return {
        row["workload"]: row[column]
        for name, column in (("shuffle", "vs best peer"), ("layouts", "ratio"))
        for row in sections.get(name, [])
        if column in row
    }


def _measure(args: argparse.Namespace) -> Row:
    # The peers that keep every file open need the room.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # As pip does when it installs a wheel, and Python may have been told not to.
    compileall.compile_dir(Path(h5prefetch.__file__).parent, quiet=1)
    options = Options(args.names, args.data.resolve(), args.scale, args.peers, args.peer_seconds)
    results: Row = {"machine": _machine(), "arguments": sys.argv[1:], "sections": {}}
    print(results["machine"], end="\n\n", flush=True)
    chosen = [name for name in SECTIONS if getattr(args, name) or (args.all and name != "beyond")]
    for name in chosen or ["shuffle"]:
        before = psutil.cpu_times()
        rows = report.median([list(_rows(name, options)) for _ in range(args.repeat)])
        _warn_of_steal(before)
        results["sections"][name] = rows
        print(_tables(name, rows), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
    return results


def _rows(name: str, options: Options) -> Iterator[Row]:
    """A section's rows, each shown as it comes, since a whole table can take minutes."""
    try:
        for row in SECTIONS[name](options):
            print(f"{name}: {report.line(row)}", file=sys.stderr)
            yield row
    except Error as error:
        sys.exit(f"{name}: {type(error).__name__}: {error}")


def _warn_of_steal(before: Any) -> None:
    after = psutil.cpu_times()
    stolen = after.steal - before.steal
    share = stolen / max(1, stolen + after.user + after.system - before.user - before.system)
    if share > 0.02:
        print(f"noisy: the host withheld {share:.0%} of the CPU time asked for", file=sys.stderr)


def _tables(name: str, rows: list[Row]) -> str:
    title, note = _description(SECTIONS[name])
    return report.markdown(title, note, rows, throughput.TABLES if name == "shuffle" else None)


def _description(section: Section) -> tuple[str, str]:
    title, _, note = (inspect.getdoc(section) or "").partition("\n\n")
    return title, note


def _machine() -> str:
    model = "an unknown processor"
    with contextlib.suppress(IndexError):
        model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    packages = ", ".join(f"{name} {version(name)}" for name in ("h5prefetch", "h5py", "numpy"))
    return f"{CORES} cores of {model}; Python {sys.version.split()[0]}, {packages}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = ", ".join(NAMES + LAYOUTS)
    add("names", nargs="*", metavar="WORKLOAD", help=f"in place of the usual: {names}")
    data = Path(__file__).with_name("data")
    add("--data", type=Path, default=data, metavar="DIR", help="where the files are kept")
    add("--scale", type=float, default=1, help="a multiple of the usual number of samples")
    add("--no-peers", dest="peers", action="store_false", help="time only h5prefetch")
    add("--peer-seconds", type=float, default=1.5, metavar="S", help="for each peer's setting")
    add("--repeat", type=int, default=1, metavar="N", help="report each figure's median of N runs")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--results", type=Path, metavar="FILE", help="measure nothing: show what --json wrote")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios to the best peer, as SVG")
    sections = parser.add_argument_group("sections", "With none named, --shuffle runs.")
    for name, section in SECTIONS.items():
        sections.add_argument(f"--{name}", action="store_true", help=_description(section)[0])
    sections.add_argument("--all", action="store_true", help="Every section but --beyond")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES + LAYOUTS):
        parser.error(f"no workload is called {unknown.pop()}: choose from {names}")
    if min(args.scale, args.repeat, args.peer_seconds) <= 0:
        parser.error("--scale, --repeat and --peer-seconds must be above 0")
    if args.results and not args.results.is_file():
        parser.error(f"{args.results} does not exist: write it with --json")
    return args


if __name__ == "__main__":
    main()
