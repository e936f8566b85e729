"""A container with a quota of 2 of its machine's 128 CPUs."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import h5prefetch
from h5prefetch.system import machine


@pytest.fixture
def pools(tmp_path, monkeypatch):
    """The size of each pool of threads that is made in the container, by name."""
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "cpu.max").write_text("200000 100000\n")
    monkeypatch.setattr(machine, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))
    sizes, make = {}, ThreadPoolExecutor.__init__

    def note(pool, size, name, *rest):
        sizes[name] = size
        make(pool, size, name, *rest)

    monkeypatch.setattr(ThreadPoolExecutor, "__init__", note)
    return sizes


def test_read_and_writer_keep_to_the_quota(pools, tmp_path):
    values = np.arange(1 << 16).reshape(256, -1)
    with h5prefetch.Writer(tmp_path / "a.h5", "x", chunks=(1, 256), compression="gzip") as writer:
        writer.append(values)
    np.testing.assert_array_equal(h5prefetch.read(tmp_path / "a.h5", "x"), values)
    assert pools["h5prefetch-compress"] == 2
    assert pools["h5prefetch-read"] == 4, "two decode while two read"
