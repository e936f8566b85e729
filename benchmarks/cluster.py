"""Sections on nodes that fill one folder together. Each docstring is printed above its table."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.daemon import Daemon, check_batches, loader, running
from benchmarks.options import Options
from benchmarks.remote import Server
from benchmarks.report import MIB, Row
from benchmarks.workloads import Workload

_USUAL = "tiles", "volumes", "pairs-gzip"
_RATIO = 16
_LEAST_BUDGET = 4 << 20
"""Beside two batches, for a small `--scale`."""


def cluster(options: Options) -> Iterator[Row]:
    """Nodes on one folder of a local disk

    A node is a daemon with memory for a sixteenth of the data, and a rank. All run two epochs of a
    full shuffle from an empty folder. Decodes are for each chunk, between all nodes, and `next job`
    is that figure for three nodes afterwards. The rest is the mean for a node in the first epoch:
    its daemon's CPU time, what it wrote and read of the folder, and its calls on paths there. The
    16 nodes read from a server on loopback, and `fetched` is in multiples of the file's size.
    """
    for workload in options.workloads(*_USUAL):
        for count in (1, 4):
            with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
                yield _measure(workload, [Path(folder)] * count)
    with contextlib.closing(Server(options.folder)) as server:
        for workload in options.workloads(*_USUAL):
            with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
                row = _measure(server.serving(workload), [Path(folder)] * 16)
            stored = sum(Path(file).stat().st_size for file in workload.files)
            yield row | {"fetched": server.sent() / stored}


def mounts(options: Options) -> Iterator[Row]:
    """Nodes on separate mounts of SeaweedFS

    As on a local disk, with a FUSE mount for each node. The file system shares the cores.
    """
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from mounts import Mounts, why_not

    if reason := why_not():
        sys.exit(f"mounts: {reason}")
    for workload in options.workloads(*_USUAL):
        with (
            tempfile.TemporaryDirectory(prefix="h5p-") as folder,
            contextlib.closing(Mounts(folder)) as system,
        ):
            points = [system.add() for _ in range(4)]
            (points[0] / "first").write_bytes(bytes(MIB))  # This makes the server's volumes.
            yield _measure(workload, [point / "cache" for point in points])


def _measure(workload: Workload, folders: Sequence[Path]) -> Row:
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as scratch:
        counts = [Path(scratch, str(number)) for number in range(len(folders))]
        with _nodes(workload, folders, counts) as nodes:
            idle = sum(node.cpu_seconds() for node in nodes)
            began, first = time.perf_counter(), _epoch(workload, nodes, seed=0)
            seconds, cpu = time.perf_counter() - began, sum(node.cpu_seconds() for node in nodes)
            calls = sum(path.stat().st_size for path in counts)
            decodes = _sum(first + _epoch(workload, nodes, seed=1), "chunks_decoded")
            check_batches(nodes[-1], workload)
        files = [path.stat().st_size for path in folders[0].rglob("*") if path.is_file()]
        with _nodes(workload, (list(folders) * 3)[:3], counts * 3) as nodes:
            again = _sum(_epoch(workload, nodes, seed=2), "chunks_decoded")
    return {
        "workload": workload.name,
        "nodes": len(folders),
        "decodes": decodes / workload.chunks,
        "copies": sum(files) / workload.nbytes,
        "files": len(files),
        "next job": again / workload.chunks,
        "first epoch, s": seconds,
        "CPU s": (cpu - idle) / len(folders),
        "written MiB": _sum(first, "disk_bytes_written") / MIB / len(folders),
        "read MiB": _sum(first, "disk_bytes_read") / MIB / len(folders),
        "calls": calls / len(folders),
        "fetched": None,
    }


@contextlib.contextmanager
def _nodes(
    workload: Workload, folders: Sequence[Path], counts: Sequence[Path]
) -> Iterator[list[Daemon]]:
    batch_bytes = workload.batch * workload.nbytes // workload.samples
    budget = max(workload.nbytes // _RATIO, 2 * batch_bytes + _LEAST_BUDGET)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                running(
                    *(budget, "--cache-dir", str(folder)),
                    disk=4 * workload.nbytes,
                    preload="count_calls.c",
                    COUNT_UNDER=str(folder),
                    COUNT_TO=str(count),
                )
            )
            for folder, count in zip(folders, counts, strict=False)
        ]


def _epoch(workload: Workload, nodes: list[Daemon], seed: int) -> list[dict[str, Any]]:
    """Each rank's figures."""

    def run(rank: int) -> dict[str, Any]:
        with loader(workload, nodes[rank].socket, seed=seed, shard=(rank, len(nodes))) as batches:
            for batch in batches:
                timing.consume(batch)
            return dict(batches.stats())

    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(run, range(len(nodes))))


def _sum(stats: list[dict[str, Any]], name: str) -> int:
    return sum(each[name] for each in stats)
