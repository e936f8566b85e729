import sys
import tracemalloc

import numpy as np
import pytest
from daemons import write
from hypothesis import given, settings
from hypothesis import strategies as st
from standin import on_both, on_standin
from standin.selections import STORAGE, expected, selections

import h5prefetch
from h5prefetch.gpu.client import reading as reading_device
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray

VALUES = np.arange(7 * 9 * 11, dtype="f4").reshape(7, 9, 11)


def read(*arguments, **options):
    return h5prefetch.read(*arguments, **{"device": "cuda", "output": "dlpack"} | options)


@on_both
def test_any_selection_arrives_through_buffers_of_any_size(tmp_path):
    file = write(tmp_path / "a.h5", **{name: (VALUES, each) for name, each in STORAGE.items()})

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(
        name=st.sampled_from(sorted(STORAGE)),
        select=selections(VALUES.shape),
        staging=st.sampled_from([60, 200, 1000, 1 << 20]),
        runs=st.sampled_from([1, 4, 4096]),
    )
    def check(name, select, staging, runs):
        reading_device.STAGING_BYTES, reading_device._MOST_RUNS = staging, min(runs, staging // 4)
        found = read(file, name, select).to_host()
        np.testing.assert_array_equal(found, expected(VALUES, select), strict=True)

    check()


@pytest.mark.parametrize("kvikio", [True, False])
@on_standin
def test_host_memory_is_bounded_and_kvikio_needs_no_staging(card, tmp_path, kvikio):
    values = np.arange(4 << 20, dtype="i8").reshape(512, -1)
    file = write(tmp_path / "a.h5", plain=values, tall=(values, {"chunks": (512, 32)}))
    if not kvikio:
        sys.modules["kvikio"] = None
    reading_device.STAGING_BYTES, staged, register = 1 << 20, [], Gpu.register
    Gpu.register = lambda gpu, at, size: (staged.append(size), register(gpu, at, size))
    read(file, "plain", 0)
    for name in ("plain", "tall"):
        staged.clear()
        tracemalloc.start()
        found = read(file, name, np.s_[3:])
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
        tracemalloc.stop()
        assert sum(staged) == (0 if kvikio and name == "plain" else 2 << 20)
        np.testing.assert_array_equal(found.to_host(), values[3:])
    assert card.registered() == []


@on_standin
def test_out_is_filled_after_its_queued_work_and_must_fit(card, tmp_path):
    file = write(tmp_path / "a.h5", x=VALUES, one=np.float32(2), text=np.array([b"a"]))
    out = DeviceArray.empty(Gpu.at(1), VALUES.shape, "f4")
    out.gpu.memset(out.pointer, 7, out.nbytes, DEFAULT_STREAM)
    assert h5prefetch.read(file, "x", out=out) is out
    np.testing.assert_array_equal(out.to_host(), VALUES)
    assert read(file, "one").to_host()[()] == 2
    card.set(memory=VALUES.nbytes)
    for arguments, words in [
        ({"path": "x", "select": 0, "out": out}, r"shape \(9, 11\)"),
        ({"path": "x", "out": out, "device": "cuda:0"}, "out is on cuda:1"),
        ({"path": "text"}, "device='cpu'"),
        ({"path": "x"}, "out of memory"),
    ]:
        with pytest.raises(h5prefetch.Error, match=words):
            read(file, **arguments)
