"""How many jobs run at once, and which."""

import threading
from types import SimpleNamespace

import pytest

from h5prefetch.daemon.job_threads import JobThreads, decoders
from h5prefetch.model.status import Tally
from h5prefetch.planner.jobs import Clear, Gather
from h5prefetch.system.threads import Pool

READS = {"reads": 10, "bytes_read": 1_500_000}


@pytest.mark.parametrize(
    ("tally", "page_faults", "widths"),
    [
        (Tally(**READS, read_seconds=0.0003, decode_seconds=0.005), 0, [2]),
        (Tally(**READS, read_seconds=0.005), 370, [2]),
        (Tally(**READS, read_seconds=0.02, decode_seconds=0.005), 0, range(16, 28)),
        (Tally(**READS, read_seconds=0.02, decode_seconds=0.005), 1000, range(16, 28)),
        (Tally(**READS, read_seconds=1), 0, [32]),
    ],
    ids=["warm", "reading into new pages", "slow", "decoding into new pages", "very slow"],
)
def test_only_stalled_reads_widen_the_crew(tally, page_faults, widths):
    threads = JobThreads(None, None, cores=2, most=32)
    threads.observe(tally, page_faults)
    assert threads.width in widths


@pytest.mark.parametrize(("threads", "most"), [(1, 1), (3, 3), (4, 36)])
def test_fewer_threads_than_cores_limit_how_many_decode(threads, most, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3})
    assert decoders(SimpleNamespace(threads=threads, reads=32)) == most


def test_busy_threads_still_let_in_one_copy_from_the_cache_and_one_job_of_another_window():
    started = []
    threads = JobThreads(
        SimpleNamespace(submit=lambda _, job: started.append(job)), None, cores=1, most=4
    )
    busy, other = SimpleNamespace(window="busy"), SimpleNamespace(window="other")
    jobs = [
        *(Clear(busy, 0, None) for _ in range(2)),
        *(Gather(busy, 0, None, None, None) for _ in range(2)),
        *(Clear(other, 0, None) for _ in range(2)),
    ]
    threads.submit(jobs)
    assert started == jobs[::2]


def test_closed_threads_start_nothing():
    started = []
    threads = JobThreads(
        SimpleNamespace(submit=lambda _, job: started.append(job)), None, cores=1, most=4
    )
    threads.close()
    threads.submit([Clear(SimpleNamespace(window="any"), 0, None)])
    assert not started


def test_work_waits_for_a_thread_where_no_more_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    free = threading.Event()
    with Pool(4) as pool:
        pool.submit(free.wait, 60)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        second = pool.submit(int, "7")
        free.set()
        assert second.result(60) == 7
