import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
from standin import Card, on_both, on_standin, until

from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.streams import Stream
from h5prefetch.writing.writer import Writer

VALUES = np.random.default_rng(0).random((12, 5001), np.float32)


def rows_of(file: Path, path: str = "x") -> np.ndarray:
    with h5py.File(file) as root:
        return root[path][:]


@on_both
def test_device_batches_reach_every_layout(tmp_path: Path) -> None:
    out, gpu = tmp_path / "out.h5", Gpu.find("cuda")
    layouts = [{"length": 12}, {"length": 12, "dtype": "f2"}, {"compression": "gzip"}]
    for number, options in enumerate(layouts):
        with Writer(out, str(number), **options) as writer:
            for batch in np.split(VALUES, [0, 1, 7]):
                writer.append(DeviceArray.from_host(gpu, batch))
        expected = VALUES.astype(options.get("dtype", "f4"))
        np.testing.assert_array_equal(rows_of(out, str(number)), expected, strict=True)
    rows = np.random.default_rng(0).permutation(12)
    with Writer(out, "x", length=12) as writer:
        writer.write(DeviceArray.from_host(gpu, rows), DeviceArray.from_host(gpu, VALUES[rows]))
    np.testing.assert_array_equal(rows_of(out), VALUES)


@on_standin
def test_the_caller_runs_ahead_of_the_gpu_in_fixed_memory(card: Card, tmp_path: Path) -> None:
    gpu = Gpu.find("cuda")
    stream, batch = Stream(gpu), DeviceArray.empty(gpu, (1, 1 << 20), np.uint8)
    batch = dataclasses.replace(batch, stream=stream.handle, ordered=True)

    del DeviceArray.to_host  # A write that kvikio failed would quietly fall back on this.

    def step(writer: Writer, value: int) -> None:
        gpu.memset(batch.pointer, value, batch.nbytes, stream.handle)
        writer.append(batch)

    for route in ("kvikio", "full card", "no kvikio"):
        card.set(memory=(2 << 20) if route == "full card" else 1 << 30)
        if route == "no kvikio":
            sys.modules["kvikio"] = None
        with Writer(tmp_path / "out.h5", route, length=40) as writer:
            with card.hold():
                for value in range(8):
                    step(writer, value)
                used = card.allocated()
            for value in range(8, 40):
                step(writer, value)
            assert card.allocated() == used
            assert (used > batch.nbytes) == (route == "kvikio" and "kvikio" in sys.modules)
        assert card.allocated() == batch.nbytes
        assert (rows_of(tmp_path / "out.h5", route) == np.arange(40)[:, None]).all()
    assert all(size != 32 << 20 for _, size in card.registered())


@on_standin
def test_a_batch_of_unknown_stream_is_copied_before_the_call_ends(
    card: Card, tmp_path: Path
) -> None:
    batch = DeviceArray.from_host(Gpu.find("cuda"), VALUES)
    with Writer(tmp_path / "out.h5", "x") as writer, ThreadPoolExecutor(1) as pool:
        with card.hold():
            call = pool.submit(writer.append, batch)
            until(lambda: card.waiting() == 2)
            assert not call.done()
        call.result()
    np.testing.assert_array_equal(rows_of(tmp_path / "out.h5"), VALUES)
