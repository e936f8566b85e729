import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from daemons import until
from processes import HOLD_READS, gzip_file, ids, is_epoch, shuffled


def together(loaders):
    with ThreadPoolExecutor(len(loaders)) as pool:
        return list(pool.map(ids, loaders))


def test_four_seeds_on_data_that_fits_decode_each_chunk_once(start_daemon, id_path):
    daemon = start_daemon("64MiB")
    loaders = [shuffled(id_path, size, seed=size) for size in (7, 32, 50, 128)]
    assert all(map(is_epoch, together(loaders) + together(loaders)))
    assert daemon.status()["chunks_decoded"] == 128


def test_shares_move_as_clients_come_go_and_fall_idle(start_daemon, tmp_path):
    def share(loader):
        return loader.stats()["window_limit"]

    # With a disk cache, a window is a few large slots, and an idle client keeps those it was lent.
    daemon = start_daemon("12MiB", "--disk-cache", "0")
    path = gzip_file(tmp_path / "a.h5", 8192)
    first, second = shuffled(path, 8), shuffled(path, 8, seed=1)
    one, other = iter(first), iter(second)
    found = ids(islice(one, 2))
    whole = share(first)
    next(other)

    def are_even():
        found.extend(ids([next(one)]))
        next(other)
        return 0.4 * whole < share(first) < 0.6 * whole > share(second) > 0.4 * whole

    until(are_even)
    until(lambda: first.stats()["state"] == "idle")
    until(lambda: next(other) and share(second) > 0.7 * whole)
    until(lambda: first.stats()["window_bytes"] < 0.3 * whole)
    second.close()
    found += ids(islice(one, 20))
    until(lambda: found.extend(ids([next(one)])) or share(first) > 0.9 * whole)
    assert is_epoch(found + ids(one), 8192)
    assert daemon.status()["host_bytes_used"] <= 12 << 20


def test_a_stopped_client_stalls_nobody_and_goes_on_later(start_daemon, id_path, run_script):
    start_daemon("8MiB")
    paused = run_script(
        """
        import sys, h5prefetch
        data = h5prefetch.Dataset(sys.argv[1], ("x", "y"))
        loop = iter(h5prefetch.Loader(data, 32, shuffle=True))
        kept = [next(loop) for _ in range(8)]
        print(flush=True)
        input()
        kept += loop
        print(len({int(i) for x, y in kept for row, i in zip(x, y) if (row == i).all()}))
        """,
        id_path,
    )
    paused.line()
    paused.process.send_signal(signal.SIGSTOP)
    assert is_epoch(ids(shuffled(id_path, seed=1)))
    paused.process.send_signal(signal.SIGCONT)
    paused.go()
    assert paused.finish()[0] == "4096"


@pytest.mark.parametrize("other", ["running", "newcomer"])
def test_a_client_whose_reads_hang_stalls_nobody(start_daemon, id_path, tmp_path, other):
    daemon, slow = start_daemon("8MiB", prelude=HOLD_READS), gzip_file(tmp_path / "slow.h5")
    Path(f"{slow}.hold").touch()
    loop = iter(shuffled(id_path, timeout=60))
    found = ids(islice(loop, other == "running"))
    with ThreadPoolExecutor() as pool:
        try:
            stuck = pool.submit(ids, shuffled(slow))
            until(Path(f"{slow}.held").exists)
            until(lambda: daemon.status()["clients"][-1]["state"] == "waiting")
            assert is_epoch(found + ids(loop))
        finally:
            Path(f"{slow}.hold").unlink()
        assert is_epoch(stuck.result())
