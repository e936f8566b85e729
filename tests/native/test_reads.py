"""The system calls that the compiled read makes, as a library preloaded under it sees them."""

import os
import subprocess
import sys

import pytest

WATCHER = r"""
#define _GNU_SOURCE
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

atomic_int calls, waiting, most, company;

/* A read waits until `company` reads have been in flight together, or for a long time. */
ssize_t pread64(int fd, void *to, size_t size, off64_t at) {
    int now = ++waiting, seen = most;
    while (now > seen && !atomic_compare_exchange_weak(&most, &seen, now)) {}
    for (int turn = 0; company && (!turn || most < company) && turn < 5000; turn++) usleep(1000);
    calls++, waiting--;
    return syscall(SYS_pread64, fd, to, size, at);
}
"""
PROGRAM = """
import ctypes, os, sys
import numpy as np
from h5prefetch.native import runs

count, size, step, company, depth = map(int, sys.argv[1:])
watched = lambda name: ctypes.c_int.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name)
data = np.random.default_rng(0).integers(0, 256, (count, step), np.uint8)
os.write(file := os.memfd_create("data"), data)
watched("calls").value, watched("company").value = 0, company
runs.set_depth(depth)
out, numbers = np.zeros(count * size, np.uint8), np.arange(count)
runs.read(file, numbers * step, np.full(count, size), numbers * size, out)
assert (out == data[:, :size].ravel()).all()
print(watched("calls").value, watched("most").value)
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives the number of system calls, and the most that were in flight."""
    library = tmp_path_factory.mktemp("watcher") / "watcher.so"
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=WATCHER, text=True, check=True)

    def run(count, size, step, company=0, depth=1):
        command = [sys.executable, "-c", PROGRAM, *map(str, (count, size, step, company, depth))]
        environment = os.environ | {"LD_PRELOAD": str(library)}
        return tuple(map(int, subprocess.check_output(command, env=environment).split()))

    return run


def test_short_runs_that_lie_close_share_a_call(read):
    assert read(count=256, size=128, step=1024) == (4, 1)


def test_wide_gaps_are_not_read(read):
    assert read(count=20, size=128, step=8192) == (20, 1)


def test_one_call_keeps_the_whole_depth_in_flight_and_no_more(read):
    assert read(count=60, size=128, step=8192, company=7, depth=7) == (60, 7)
