"""Sections on how fast batches come. Each one's docstring is printed above its table."""

from collections.abc import Iterator

from benchmarks import bounds
from benchmarks.daemon import Run, check_batches, run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.workloads import LAYOUTS, NAMES, Single

FIRST, TWO, LATER = slice(0, 1), slice(0, 2), slice(1, None)
_SHORT_EPOCHS = 6
"""Where an epoch takes a fraction of a second, a single one is mostly noise."""
_LEAST_BUDGET = 12 * MIB
"""Room for a batch of images, which a quarter of the data lacks at a small `--scale`."""
TABLES = (
    ("workload", "h5prefetch", "vs best peer", "of floor", "decodes", "budget MiB", "peak MiB"),
    ("workload", "forum", "expert", "hidefix", "buffered", "floor", "in RAM"),
    ("workload", "first", "later", "peer first", "peer later", "ratio first", "ratio later"),
)
"""The columns of the shuffle section's tables."""


def shuffle(options: Options) -> Iterator[Row]:
    """A uniform shuffle, with memory for a quarter of the data

    Samples a second. h5prefetch is timed over two whole epochs from an empty cache, from before
    `Dataset(...)`. Each peer has the better of no workers and one a core. On `episodes` and `files`
    the peers run whole epochs too, and all go on to a sixth: `later` is the second to the last.
    Elsewhere `buffered` runs one epoch, and the others are timed for a few seconds once under way,
    with a smaller batch where they read sample by sample and a full one would take too long.
    Decodes are for each chunk in an epoch, and include what was read ahead for a third. Memory is
    the peak of the daemon and its workers.
    """
    for workload in options.workloads(*NAMES):
        budget = workload.nbytes // 4
        with running(budget) as daemon:
            run = run_epochs(daemon, workload, 2 if isinstance(workload, Single) else _SHORT_EPOCHS)
            check_batches(daemon, workload)
        yield {
            "workload": workload.name,
            "h5prefetch": run.rate(TWO),
            "first": run.rate(FIRST),
            "later": run.rate(LATER),
            "decodes": run.decodes_per_chunk,
            "budget MiB": budget / MIB,
            "peak MiB": run.peak_bytes / MIB,
            **(_against_peers(run, budget, options.peer_seconds) if options.peers else {}),
        }


def layouts(options: Options) -> Iterator[Row]:
    """More layouts, with memory for a quarter of the data

    Samples a second over two whole epochs of a uniform shuffle, opening included, with no disk
    cache. The peer is torch's `DataLoader` over the class that users write, which keeps its file
    open and reads sample by sample. It has the better of no workers and one a core.
    """
    for workload in options.workloads(*LAYOUTS):
        budget = max(workload.nbytes // 4, _LEAST_BUDGET)
        with running(budget) as daemon:
            run = run_epochs(daemon, workload)
            check_batches(daemon, workload)
        row = {"workload": workload.name, "h5prefetch": run.rate()}
        if options.peers:
            from benchmarks import peers

            times = peers.users_seconds(workload, len(run.seconds))
            for title, epochs in (("ratio", TWO), ("ratio first", FIRST), ("ratio later", LATER)):
                row[title] = min(sum(each[epochs]) for each in times) / sum(run.seconds[epochs])
            row["DataLoader"] = run.rate() / row["ratio"]
        yield row | {"budget MiB": budget / MIB, "peak MiB": run.peak_bytes / MIB}


def cached(options: Options) -> Iterator[Row]:
    """Data that fits: memory for twice the data

    Samples a second over the second and third epochs, and the decodes in them.
    """
    for workload in options.workloads("tiles", "pairs-gzip"):
        with running(2 * workload.nbytes) as daemon:
            run = run_epochs(daemon, workload, epochs=3)
            check_batches(daemon, workload)
        row = {
            "workload": workload.name,
            "h5prefetch": run.rate(LATER),
            "later decodes": run.decodes[-1] - run.decodes[0],
            "peak MiB": run.peak_bytes / MIB,
        }
        if options.peers:
            rate = bounds.in_ram(workload)
            row |= {"in RAM": rate, "of in RAM": run.rate(LATER) / rate}
        yield row


def _against_peers(run: Run, budget: int, seconds: float) -> Row:
    # Imported here, so that a run without peers does not wait for torch.
    from benchmarks import peers

    workload, by_epoch = run.workload, {}
    if isinstance(workload, Single):
        rates = peers.steady_rates(workload, budget, seconds)
    else:
        times = peers.epoch_seconds(workload, budget, len(run.seconds))

        def best(epochs: slice) -> dict[str, float]:
            samples = workload.samples * len(run.seconds[epochs])
            return {peer: samples / min(sum(s[epochs]) for s in times[peer]) for peer in times}

        rates = best(TWO)
        for name, epochs in (("first", FIRST), ("later", LATER)):
            rate = by_epoch[f"peer {name}"] = max(best(epochs).values())
            by_epoch[f"ratio {name}"] = run.rate(epochs) / rate
    floor = bounds.floor(workload)
    return {
        "vs best peer": run.rate(TWO) / max(rates.values()),
        "of floor": run.rate(TWO) / floor,
        **rates,
        "floor": floor,
        "in RAM": bounds.in_ram(workload),
        **by_epoch,
    }
