import os

import h5py
import numpy as np
import pytest
from daemons import FALLBACK, until
from processes import children, descriptors, figure, gzip_file, ids, is_epoch, shuffled

import h5prefetch


def test_large_batches_need_no_dev_shm_and_stay_within_the_bound(start_daemon, tmp_path):
    daemon = start_daemon("96MiB")
    pid, path = daemon.process.pid, gzip_file(tmp_path / "a.h5", 8192, 4096, 8)
    with shuffled(path, 1024) as loader:
        assert is_epoch(ids(loader), 8192)
        with open(f"/proc/{pid}/maps") as maps:
            assert "/dev/shm" not in maps.read() + str(descriptors(pid))
    workers = children(pid)
    peak = sum(figure(each, "VmHWM") for each in (pid, *workers))
    assert peak < (1.1 * 96 + 150 + 50 * len(workers)) * 2**20


@pytest.mark.parametrize("storage", [{"compression": "gzip"}, FALLBACK], ids=["direct", "fallback"])
def test_memory_levels_off_under_random_reads_of_many_datasets(start_daemon, tmp_path, storage):
    def private_bytes():
        pid = daemon.process.pid
        return sum(figure(each, "RssAnon") for each in ("self", pid, *children(pid)))

    values = np.arange(8 * 25 * 32, dtype="i4").reshape(8, 25, 32, 1).repeat(256, 3)
    for number, datasets in enumerate(values):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for name, rows in enumerate(datasets):
                file.create_dataset(str(name), data=rows, chunks=(4, 256), **storage)
    daemon = start_daemon("4MiB")
    data = h5prefetch.Dataset(tmp_path / "*.h5", "*")
    usage = []
    for half in np.random.default_rng(0).integers(len(data), size=(2, 100, 40)):
        for rows in half:
            assert (data[rows] == rows[:, None]).all()
        usage.append(private_bytes())
    assert usage[1] - usage[0] < 20 << 20


def test_a_users_daemons_share_the_default_and_take_it_back(start_daemon):
    def limits(*daemons):
        return [daemon.status()["host_bytes_limit"] >> 20 for daemon in daemons]

    job = {"SLURM_MEM_PER_NODE": "1200", "SLURM_JOB_ID": str(os.getpid())}
    first = start_daemon(None, env=job)
    sized = start_daemon("25%", env=job)
    elsewhere = start_daemon(None, env=job | {"SLURM_JOB_ID": f"1{os.getpid()}0"})
    assert limits(first, sized, elsewhere) == [300] * 3
    second = start_daemon(None, env=job)
    assert limits(second) == [150]
    until(lambda: limits(first, sized, elsewhere) == [150, 300, 300], "the first to shrink")
    second.kill()
    until(lambda: limits(first) == [300], "the first to grow")
