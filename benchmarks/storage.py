"""Sections on cold and slow storage. Each one's docstring is printed above its table."""

import sys
from collections.abc import Iterator

import psutil

from benchmarks import bounds, timing, workloads
from benchmarks.daemon import check_batches, run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.throughput import FIRST

_DEPTH = 32
"""The daemon's reads in flight."""
_DELAY_SECONDS = 0.002
"""As in `slow_reads.c`."""
_RAW_BYTES = 10_000 * 224 * 224 * 3


def storage(options: Options) -> Iterator[Row]:
    """Cold and slow storage, with memory for a quarter of the data

    Samples a second. Cold: the first epoch, after the file is dropped from the page cache. The
    plain read takes the same ranges, shuffled, on 32 threads from a file that is just as cold, and
    decodes nothing. Slow: two epochs, with 2 ms added to each read, HDF5's own too. With 32 reads
    in flight, that allows 16,000 samples a second. Each share is of that limit, or of the same
    epochs when warm where those are slower.
    """
    for workload in options.workloads("rows", "raw"):
        if len(ranges := bounds.sample_ranges(workload)) != workload.samples:
            print(f"skipping {workload.name}: a sample is not one read", file=sys.stderr)
            continue
        budget = workload.nbytes // 4
        with running(budget) as daemon:
            warm = run_epochs(daemon, workload)
        with running(budget, preload="slow_reads.c") as daemon:
            slow = run_epochs(daemon, workload).rate()
        with running(budget) as daemon:
            timing.chill(workload)
            cold = run_epochs(daemon, workload, 1).rate()
        plain = bounds.cold_read(workload, ranges, _DEPTH)
        yield {
            "workload": workload.name,
            "warm": warm.rate(),
            "cold": cold,
            "plain read": plain,
            "cold, of its limit": cold / min(plain, warm.rate(FIRST)),
            "slow": slow,
            "slow, of its limit": slow / min(_DEPTH / _DELAY_SECONDS, warm.rate()),
        }


def beyond(options: Options) -> Iterator[Row]:
    """A file larger than memory

    One epoch of `raw`, grown to a quarter more than this machine's memory, with a budget of 1 GiB.
    The plain read takes the same rows, shuffled, on 32 threads. Both start cold. `--all` leaves
    this section out, for the size of its file.
    """
    growth = 1.25 * psutil.virtual_memory().total / _RAW_BYTES
    workload = workloads.prepare("raw", options.folder, round(growth, 1) * options.scale)
    ranges = bounds.sample_ranges(workload)
    with running(1024 * MIB) as daemon:
        timing.chill(workload)
        run = run_epochs(daemon, workload, 1)
        check_batches(daemon, workload)
    plain = bounds.cold_read(workload, ranges, _DEPTH)
    yield {
        "file MiB": workload.nbytes / MIB,
        "h5prefetch": run.rate(),
        "plain read": plain,
        "of plain read": run.rate() / plain,
        "peak MiB": run.peak_bytes / MIB,
    }
