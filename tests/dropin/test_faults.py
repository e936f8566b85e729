"""What stays with h5py, and how training goes on when the daemon or a file lets it down."""

import multiprocessing
import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from daemons import write
from dropin_classes import (
    ROWS,
    WIDTH,
    Calls,
    EachCall,
    InInit,
    Lazy,
    compare,
    make_file,
    opened,
    settled,
)
from processes import children, descriptors
from torch.utils.data import dataloader

from h5prefetch import DataLoader
from h5prefetch.user import progress


class Rows(Lazy):
    def sample(self, index):
        return self.file["x"][index]


def ours(caught):
    return [str(each.message) for each in caught if "h5prefetch" in str(each.message)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_missing_daemon_gives_one_warning(h5, folder, monkeypatch, recwarn, workers):
    monkeypatch.setenv("H5PREFETCH_SOCKET", str(folder / "none.sock"))
    stats = compare(lambda: Rows(h5), 8, True, num_workers=workers)
    assert stats["not_served"] == {"there is no daemon": pytest.approx(2 * ROWS, abs=2)}
    (warning,) = ours(recwarn)
    assert "plain h5py" in warning


def test_a_daemon_that_cannot_start_gives_one_warning(h5, run_script):
    script = """
        import sys, dropin_classes as classes
        print(classes.compare(lambda: classes.InInit(sys.argv[1]), 8, num_workers=2)["foreseen"])
        """
    env = {"H5PREFETCH_HOST_CACHE": "nonsense", "PYTHONPATH": os.pathsep.join(sys.path)}
    output, errors = run_script(script, h5, env=env).finish()
    assert (output, errors.count("plain h5py")) == ("0.0", 1)
    assert "nonsense" in errors


def test_where_no_thread_can_start_reads_go_to_h5py(h5, daemon, run_script, tmp_path):
    source = "int pthread_create(void *t, void *a, void *f, void *x) { return 11; }"
    build = ["cc", "-shared", "-fPIC", "-o", tmp_path / "none.so", "-x", "c", "-"]
    subprocess.run(build, input=source.encode(), check=True)
    script = """
        import sys, dropin_classes as classes
        print(*classes.compare(lambda: classes.InInit(sys.argv[1]), 8, True)["not_served"])
        """
    env = {"LD_PRELOAD": str(tmp_path / "none.so"), "PYTHONPATH": os.pathsep.join(sys.path)}
    env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "H5PREFETCH_SOCKET": daemon.socket}
    output, errors = run_script(script, h5, env=env).finish()
    assert (output, errors.count("plain h5py")) == ("there is no daemon", 1)


@pytest.mark.parametrize(("workers", "foresight"), [(2, True), (0, False)])
def test_a_daemon_that_dies_gives_one_warning(h5, start_daemon, recwarn, workers, foresight):
    daemon = start_daemon("2MiB")
    loader, rows = DataLoader(Rows(h5), 2, num_workers=workers, foresight=foresight), []
    for _ in range(2):
        for batch, _ in loader:
            rows += (batch[:, 0] // WIDTH).tolist()
            daemon.kill()
    assert rows == [*range(ROWS)] * 2
    assert 0 < loader.stats()["served"] <= 0.5
    assert len(ours(recwarn)) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_long_wait_is_told_of_in_the_loops_process(
    h5, start_daemon, caplog, monkeypatch, workers
):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.1)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(progress, "_FIRST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(progress, "_lines", {})
    daemon = start_daemon("2MiB")

    def resume(record):
        if "a batch" in record.getMessage():
            os.kill(pid, signal.SIGCONT)
        return True

    class Stops(Rows):
        def sample(self, index):
            if index == 4:
                os.kill(pid, signal.SIGSTOP)
            return super().sample(index)

    pid = daemon.status()["pid"]
    caplog.handler.addFilter(resume)
    try:
        list(DataLoader(Stops(h5), 8, sampler=range(8), num_workers=workers, foresight=False))
    finally:
        caplog.handler.removeFilter(resume)
    assert "a batch: " in caplog.text


def test_a_worker_that_is_busy_in_the_class_is_told_of_too(monkeypatch):
    told = multiprocessing.Event()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "forward", lambda wait: "workers" in wait.label and told.set())
    assert list(DataLoader(Calls(lambda _: told.wait(30), 1), None, num_workers=1)) == [True]


def test_a_newer_torch_is_served(h5, daemon, monkeypatch):
    for library in (torch, h5py):
        monkeypatch.setattr(library, "__version__", "9.0.0")
    assert compare(lambda: Rows(h5), 8, True, epochs=1)["foreseen"] > 0.9


@pytest.mark.parametrize(
    ("kind", "name"),
    [(dataloader._MultiProcessingDataLoaderIter, "_reset"), (h5py.Dataset, "read_direct")],
)
def test_it_steps_aside_where_what_it_hooks_has_changed(h5, monkeypatch, recwarn, kind, name):
    monkeypatch.setattr(kind, name, lambda self, other: None)
    stats = compare(lambda: Rows(h5), 8, True, epochs=1)
    (warning,) = ours(recwarn)
    assert name in warning
    assert (stats["reads"], [name in why for why in stats["not_served"]]) == (0, [True])


@pytest.mark.parametrize(
    ("options", "why"),
    [({"mode": "r+"}, "open for writing"), ({"driver": "core"}, "not a plain local one")],
)
def test_a_file_that_the_daemon_may_see_otherwise_stays_with_h5py(file, daemon, options, why):
    with h5py.File(make_file(file), rdcc_nbytes=0, **options) as handle:
        loader = DataLoader(handle["x"], 8)
        assert torch.cat(list(loader)).numpy().tolist() == handle["x"][:].tolist()
    ((reason, count),) = loader.stats()["not_served"].items()
    assert why in reason
    assert count == ROWS


@pytest.mark.parametrize(
    ("storage", "shuffle"),
    [
        ({}, True),
        ({"chunks": (1, WIDTH), "compression": "gzip"}, True),
        ({"chunks": (ROWS // 2, WIDTH), "compression": "gzip"}, False),
    ],
    ids=["contiguous", "a row a chunk", "in order"],
)
def test_the_daemon_is_not_asked_where_it_would_be_no_faster(file, daemon, storage, shuffle):
    write(file, x=(np.ones((ROWS, WIDTH), "f4"), storage))
    before = daemon.status()["samples"]
    with h5py.File(file, rdcc_nbytes=ROWS * WIDTH * 3) as handle:
        stats = compare(lambda: handle["x"], 8, shuffle)
    assert stats["reads"] == 2 * ROWS
    assert stats["served"] == 1 if shuffle else "chunk cache" in str(stats["not_served"])
    assert daemon.status()["samples"] == before


def test_a_replaced_file_keeps_its_values_until_it_is_opened_again(file, tmp_path, daemon):
    kept, reopened = Rows(make_file(file)), EachCall(file)
    batches = zip(DataLoader(kept), DataLoader(reopened), strict=True)
    for row, ((old, _), (new, _)) in enumerate(batches):
        assert (old[0, 0], new["x"][0, 0]) == (row * WIDTH, row * WIDTH + 7 * (row > 20))
        if row == 20:
            os.replace(make_file(tmp_path / "new.h5", first=7), file)


def test_a_damaged_chunk_raises_h5pys_error_for_its_rows_alone(file, daemon):
    options = {"chunks": (ROWS // 2, 2 * WIDTH), "compression": "gzip"}
    with opened(write(file, x=(np.ones((ROWS, 2 * WIDTH), "f4"), options))) as handle:
        place = handle["x"].id.get_chunk_info(1).byte_offset
    with open(file, "r+b") as raw:
        raw.seek(place + 20), raw.write(b"\xff" * 50)

    class Forgiving(Rows):
        def sample(self, index):
            try:
                return super().sample(index)
            except OSError as error:
                return str(error)

    compare(lambda: Forgiving(file), 8, True, collate_fn=list)


def test_a_closed_file_raises_h5pys_error(h5, daemon):
    dataset = InInit(h5)
    batches = iter(DataLoader(dataset, 4))
    next(batches), dataset.file.close()
    with pytest.raises((RuntimeError, ValueError, OSError), match="identifier"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("whole", [True, False])
def test_an_epoch_leaves_no_process_and_no_descriptor(h5, daemon, workers, whole):
    def run():
        batches = iter(DataLoader(EachCall(h5), 8, num_workers=workers, collate_fn=len))
        list(batches) if whole else next(batches)

    def held():
        return children(os.getpid()), [n for n in descriptors().values() if "h5" in n]

    run()
    before = held()
    run()
    assert held() == before


@pytest.mark.parametrize("named", [False, True])
def test_unforeseeable_reads_are_decoded_once_through_the_disk(folder, start_daemon, named):
    options = ["--cache-dir", folder / "cache"] * named
    daemon = start_daemon("2MiB", "--disk-cache", "64MiB", *options)
    x = np.arange(5 * 50 * 6 * 200, dtype="f4").reshape(5, 50, 6, 200)
    for part in range(6):
        settled(folder / f"{part}.h5", x=(x + part, {"chunks": (3, 32, 6, 64), "compression": 0}))

    class Random(Rows):
        def sample(self, index):
            part, run, step = np.random.default_rng().integers((6, 5, 48)).tolist()
            with opened(folder / f"{part}.h5") as file:
                window = file["x"][run, step : step + 3, 1:]
            assert np.array_equal(window, x[run, step : step + 3, 1:] + part)
            return index

    def epoch():
        before = daemon.status()
        list(loader)
        return {key: daemon.status()[key] - before[key] for key in ("chunks_decoded", "samples")}

    loader = DataLoader(Random(None), 8, sampler=range(400), num_workers=1)
    first, later, stats = epoch(), epoch(), loader.stats()
    assert stats["served"] == 1
    assert first["chunks_decoded"] < 3 * 96
    assert later["chunks_decoded"] <= 8
    assert later["samples"] < 40, "saved rows take no request"
    assert "the disk cache has it" in stats["not_foreseen"]


def test_a_table_with_no_disk_cache_is_told_so_and_is_prefetched_later(file, start_daemon, recwarn):
    start_daemon("2MiB", "--disk-cache", 0)
    x = np.arange(1024 * WIDTH, dtype="f4").reshape(-1, WIDTH)
    write(file, x=(x, {"chunks": (128, WIDTH // 4), "compression": 0}))

    class Scattered(Rows):
        def sample(self, index):
            return super().sample(pow(7, index, 1021))

    assert 0.45 < compare(lambda: Scattered(file), 8, True)["foreseen"] < 0.6
    (warning,) = ours(recwarn)
    assert "disk cache" in warning
    assert "h5prefetch.Dataset" in warning
