"""Sections on more jobs, data and cores. Each one's docstring is printed above its table."""

import functools
import multiprocessing
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import h5py
import numpy as np

import h5prefetch
from benchmarks.daemon import loader, run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.timing import time_epoch
from benchmarks.workloads import Workload, make_once

_JOBS = 4
_DESCRIPTORS = 1024


def sharing(options: Options) -> Iterator[Row]:
    """Four jobs with four seeds on one daemon

    Decodes of each chunk while every job runs one epoch, what is read ahead included. With memory
    for a quarter of the data, four jobs are set against one that has a quarter of that memory.
    """
    for workload in options.workloads("tiles"):
        if not workload.chunks:
            print(f"skipping {workload.name}: it has no chunks to decode", file=sys.stderr)
            continue
        alone = _decodes(workload, jobs=1, budget=workload.nbytes // 4 // _JOBS)
        together = _decodes(workload, _JOBS, budget=workload.nbytes // 4)
        yield {
            "workload": workload.name,
            "four, data fits": _decodes(workload, _JOBS, budget=2 * workload.nbytes),
            "four, a quarter": together,
            "one, a sixteenth": alone,
            "four vs one": together / alone,
        }


def growth(options: Options) -> Iterator[Row]:
    """Ten times the samples, with memory for a quarter of the data

    Over two epochs. Memory is the peak of the daemon and its workers, less the budget.
    """
    for name in options.names or ("rows", "pairs-gzip"):
        for factor in (1, 10):
            workload = options.workload(name, factor)
            budget = workload.nbytes // 4
            with running(budget) as daemon:
                run = run_epochs(daemon, workload)
            yield {
                "workload": name,
                "samples": workload.samples,
                "us a sample": 1e6 / run.rate(),
                "decodes": run.decodes_per_chunk,
                "budget MiB": budget / MIB,
                "MiB beyond it": (run.peak_bytes - budget) / MIB,
            }


def many(options: Options) -> Iterator[Row]:
    """Many files, groups and chunks

    Seconds from before `Dataset(...)` to the first shuffled batch, and the peak memory of the
    daemon and its workers by then. The budget is 64 MiB, and the daemon may have 1,024 descriptors.
    """
    for kind, usual, write, files, path in (
        ("files", 10_000, _write_files, "*.h5", "data"),
        ("groups", 10_000, _write_groups, "", "*/data"),
        ("chunks", 500_000, _write_chunks, "", "data"),
    ):
        for factor in (1, 10):
            count = max(2, round(usual * options.scale * factor))
            place = options.folder / f"many-{kind}-{count}{'' if files else '.h5'}"
            make_once(place, functools.partial(write, count=count))
            yield {"kind": kind, "count": count, **_first_batch(str(place / files), path)}


def _decodes(workload: Workload, jobs: int, budget: int) -> float:
    context = multiprocessing.get_context("spawn")
    with (
        running(budget) as daemon,
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context) as pool,
    ):
        job = functools.partial(_job, workload, daemon.socket, manager.Barrier(jobs))
        list(pool.map(job, range(jobs)))
        return daemon.status().chunks_decoded / workload.chunks


def _job(workload: Workload, socket: str, start: Barrier, seed: int) -> None:
    with loader(workload, socket, seed=seed) as batches:
        start.wait(timeout=60)
        time_epoch(batches, workload.samples)


def _first_batch(files: str, path: str) -> Row:
    with running(64 * MIB) as daemon:
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
        start = time.perf_counter()
        data = h5prefetch.Dataset(files, path, socket=daemon.socket)
        with h5prefetch.Loader(data, 64, shuffle=True) as batches:
            next(iter(batches))
            return {"seconds": time.perf_counter() - start, "peak MiB": daemon.peak_bytes() / MIB}


def _write_files(path: Path, count: int) -> None:
    path.mkdir()
    with h5py.File(path / "0.h5", "w") as file:
        file["data"] = np.ones((8, 16), np.float32)
    for number in range(1, count):
        shutil.copyfile(path / "0.h5", path / f"{number}.h5")


def _write_groups(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        for number in range(count):
            file[f"episode_{number}/data"] = np.full((8, 16), number, np.float32)


def _write_chunks(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        data = file.create_dataset("data", (count, 16), np.float32, chunks=(1, 16))
        # HDF5 keeps some kilobytes for each chunk that one write touches.
        for start in range(0, count, 4096):
            data[start : start + 4096] = np.full((min(4096, count - start), 16), start, np.float32)
