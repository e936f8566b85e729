"""`device="cuda"` through a real daemon. The output "dlpack" needs no framework."""

import gc
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import h5py
import numpy as np
import pytest
from daemons import id_file, write
from standin import on_both, on_standin, spawn, until
from standin.loops import GZIP, NO_HOLES, WIDTH, check_epoch, ids, on_device, serve
from web import WebServer

import h5prefetch
from h5prefetch import Attr, Dataset, Field, Index, Loader, Mask
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray

MIB = 1 << 20


def numbered(file):
    return Dataset(file, ("x", Index()))


@pytest.mark.parametrize(
    ("backend", "device"), [("kvikio", "2MiB"), ("kvikio", "64MiB"), ("posix", "64MiB")]
)
@on_both
def test_whole_epochs_arrive_by_every_route(tmp_path, backend, device):
    daemon = serve(tmp_path, "2MiB", device, backend)
    files = [id_file(tmp_path / "0.h5", 150, WIDTH), tmp_path / "1.h5", tmp_path / "2.h5"]
    id_file(files[1], 150, WIDTH, first=150, **GZIP)
    id_file(files[2], 33, WIDTH, first=300)
    for loader in (on_device(numbered(files), shuffle=True), Loader(numbered(files), 8)):
        with loader:
            for _ in range(3):
                check_epoch(loader, 333)
    status = daemon.status()
    assert status["backend"] == backend
    assert bool(status["devices"][0]["cache_bytes"]) == (device == "64MiB")


@on_standin
def test_large_uncompressed_rows_never_touch_the_host_window(card, tmp_path):
    daemon = serve(tmp_path, device="2MiB", backend="kvikio")
    data = numbered(id_file(tmp_path / "a.h5", 64, WIDTH))
    with on_device(data, 16) as loader:
        check_epoch(loader, 64)
        assert card.registered(daemon.process.pid) == []
        assert loader.stats()["bytes_read"] >= 64 * 4 * WIDTH
        assert loader.stats()["device"] == "cuda:0"


def assert_same(found, wanted):
    if isinstance(wanted, list | tuple):
        assert (type(found), len(found)) == (type(wanted), len(wanted))
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
        return
    if isinstance(found, DeviceArray):
        found = found.to_host()
    np.testing.assert_array_equal(found, wanted, strict=True)


def crops(samples, rng):
    start = rng.integers(0, 30, len(samples))
    return 0, start, start + rng.integers(0, 9, len(samples))


@on_both
def test_every_kind_of_field_equals_the_hosts(tmp_path):
    serve(tmp_path)
    wide = np.random.default_rng(0).random((40, WIDTH), "f4")
    file = write(
        tmp_path / "a.h5",
        wide=wide,
        gzip=(wide.astype(">f4"), GZIP),
        waves=(wide[:, :5] * (1 + 2j)).astype("c8"),
        flags=wide[:, 0] > 0.5,
        nothing=np.zeros((40, 0), "i2"),
        long=wide[:, 1].astype(np.longdouble),
        fixed=np.arange(40).astype("S3"),
        pairs=np.array([(n, n / 2) for n in range(40)], "i2,f8"),
        text=np.array([str(n) for n in range(40)], h5py.string_dtype()),
    )
    with h5py.File(file, "r+") as opened:
        opened.attrs["rate"] = 2.5
    windows = [Field(name, window=range(-2, 2), edge="zero") for name in ("wide", "gzip")]
    numeric = (
        *("wide", "gzip", "waves", "flags", "nothing", *windows, Mask(windows[0]), Index()),
        *(Attr("/", "rate"), Field("gzip", select=np.s_[::3], dtype="f2")),
    )
    ragged = [Field("waves", boxes=crops, ragged=kind) for kind in (True, "concat")]
    mixes = [numeric, (*numeric, *ragged, "long", "fixed", "pairs"), ("text", "wide"), ("fixed",)]
    for fields in [*mixes, (Index(),)]:
        data = Dataset(file, fields, **({"length": 40} if len(fields) == 1 else {}))
        order = {"shuffle": True, "seed": 0}
        with on_device(data, 6, **order) as found, Loader(data, 6, **order) as wanted:
            for _ in range(3):
                for batch, reference in zip(found, wanted, strict=True):
                    assert_same(batch, reference)
                    for value, host in zip(batch, reference, strict=True):
                        plain = isinstance(host, np.ndarray) and host.dtype.char not in "gSV"
                        assert isinstance(value, DeviceArray) == plain


@pytest.mark.parametrize(("device", "batch_size"), [("64MiB", 8), ("2MiB", 100)])
@on_both
def test_kept_batches_never_change_even_when_the_daemon_is_killed(tmp_path, device, batch_size):
    daemon = serve(tmp_path, device=device)
    rows = 30 * batch_size
    data = Dataset(id_file(tmp_path / "a.h5", rows, WIDTH, **GZIP), "x")
    with on_device(data, batch_size) as loader:
        loop = iter(loader)
        kept = list(itertools.islice(loop, 12))
        daemon.kill()
        daemon.start()
        kept += loop
    gc.collect()
    assert [row for batch in kept for row in ids(batch)] == list(range(rows))


@on_standin
def test_a_slot_is_not_reused_while_the_gpu_has_yet_to_read_it(card, tmp_path):
    daemon = serve(tmp_path)
    data, gpu = Dataset(id_file(tmp_path / "a.h5", 400, WIDTH, **GZIP), "x"), Gpu.at(0)
    result = DeviceArray.empty(gpu, (400, WIDTH), "i4")

    def train():
        for number, batch in enumerate(loader):
            target = result.pointer + number * batch.nbytes
            gpu.copy_on_device(target, batch.pointer, batch.nbytes, DEFAULT_STREAM)

    with on_device(data) as loader:
        loop = threading.Thread(target=train)
        with card.hold(pid=os.getpid()):
            loop.start()
            until(card.waiting)
            assert daemon.status()["batches"] < 50
        loop.join()
        assert ids(result) == list(range(400))


@on_standin
def test_a_batch_is_not_announced_before_its_upload_has_ended(card, tmp_path):
    daemon = serve(tmp_path)
    data = numbered(id_file(tmp_path / "a.h5", 64, WIDTH, **GZIP))
    with on_device(data, timeout=0.5) as loader:
        loop = iter(on_device(data))
        next(loop)  # So that the daemon has begun to use the card.
        with card.hold(pid=daemon.process.pid):
            with pytest.raises(TimeoutError):
                next(iter(loader))
            assert daemon.status()["devices"], "the daemon answers while the GPU is held"
        check_epoch(on_device(data), 64)


@on_standin
def test_a_loader_gets_the_room_that_a_closed_one_has_yet_to_give_back(card, tmp_path):
    patient = "from h5prefetch.daemon import devices; devices.PATIENCE_SECONDS = 60"
    daemon = serve(tmp_path, device="2MiB", prelude=patient)
    data = numbered(id_file(tmp_path / "a.h5", 400, WIDTH, **GZIP))
    with ThreadPoolExecutor(1) as pool, on_device(data) as second:
        with card.hold(pid=daemon.process.pid):
            with on_device(data, timeout=0.2) as first:
                while not card.waiting():
                    with pytest.raises(TimeoutError):
                        next(iter(first))
            epoch = pool.submit(check_epoch, second, 400)
            assert not wait([epoch], 0.3).done
        epoch.result()


@pytest.mark.parametrize("holes", [True, False])
@on_standin
def test_leaving_a_loop_and_closing_give_everything_back(card, tmp_path, holes):
    exec(prelude := "" if holes else NO_HOLES, {})
    daemon = serve(tmp_path, "4MiB", "2MiB", prelude=prelude)
    data = numbered(id_file(tmp_path / "a.h5", 400, WIDTH, **GZIP))
    with on_device(data, 50, shuffle=True) as loader:
        for count in (1, 3, 2, 1):
            for values, index in itertools.islice(loader, count):
                assert ids(values) == ids(index)
        check_epoch(loader, 400)
    del values, index
    until(lambda: daemon.status()["devices"][0]["bytes_used"] == 0)
    until(lambda: gc.collect() >= 0 and card.mapped() == 0)
    assert card.registered() == []


@on_standin
def test_tables_are_shared_kept_while_in_use_and_evicted_oldest_first(card, tmp_path):
    # Room for two tables of 8 MiB, and on the host for none.
    daemon = serve(tmp_path, "2MiB", "24MiB", env={"H5PREFETCH_DISK_CACHE": "0"})
    a, b, c = (numbered(id_file(tmp_path / f"{n}.h5", 512, WIDTH, **GZIP)) for n in "abc")

    def decodes(data):
        with on_device(data, 32, shuffle=True) as loader:
            check_epoch(loader, 512)
            stats = loader.stats()
        until(lambda: (card := daemon.status()["devices"][0])["bytes_used"] == card["cache_bytes"])
        assert card.allocated(daemon.process.pid) <= 24 * MIB
        return stats["chunks_decoded"]

    assert [decodes(data) > 0 for data in (a, b, a, c, a, b)] == [1, 1, 0, 1, 0, 1]
    loops = [iter(on_device(data, 32)) for data in (a, b)]
    for loop in loops:
        next(loop)
    with on_device(c, 32) as loader:
        check_epoch(loader, 512)
    assert [ids(values)[0] for loop in loops for values, _ in loop] == [*range(32, 512, 32)] * 2
    del loops, loop
    gc.collect()
    until(lambda: not daemon.status()["clients"])
    assert decodes(a) == decodes(b) == 0

    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("24MiB", "10MiB"))
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: card.allocated(daemon.process.pid) == 8 * MIB)


@on_standin
def test_batches_that_grow_get_larger_slots_until_the_budget_ends(card, tmp_path):
    daemon = serve(tmp_path, "128MiB", "20MiB")
    data = Dataset(id_file(tmp_path / "a.h5", 1500, WIDTH, **GZIP), "x")
    order = [range(size) for size in (1, 2, 40, 3, 200, 300, 5, 1500)]
    loop, kept = iter(on_device(data, 1, batch_sampler=order)), None
    for rows in order[:-1]:
        batch = next(loop)
        kept = kept or batch
        assert ids(batch) == list(rows)
        assert card.allocated(daemon.process.pid) <= 20 * MIB
    with pytest.raises(MemoryError, match="--device-cache"):
        next(loop)
    assert ids(kept) == [0]


@on_standin
def test_a_damaged_chunk_raises_at_its_batch_and_is_never_cached(tmp_path):
    serve(tmp_path)
    file = id_file(tmp_path / "a.h5", 64, WIDTH, **GZIP)
    with h5py.File(file, "r+") as opened:
        opened["x"].id.write_direct_chunk((20, 0), b"not deflate")
    for _ in range(2):
        loop = iter(on_device(Dataset(file, "x")))
        assert ids(next(loop)) + ids(next(loop)) == list(range(16))
        with pytest.raises(OSError, match=r"a\.h5"):
            next(loop)


@on_standin
def test_labels_are_uploaded_and_a_slot_takes_one_wait(card, tmp_path):
    as_with_cupy = "from h5prefetch.gpu import rows; rows.DriverMover.least_row_bytes = 1"
    daemon = serve(tmp_path, prelude=as_with_cupy)
    data = Dataset(id_file(tmp_path / "a.h5", 512, WIDTH), ("x", "y"))
    with on_device(data, shuffle=True) as loader:
        check_epoch(loader, 512)
        before = card.waits(daemon.process.pid)
        check_epoch(loader, 512)
        assert card.waits(daemon.process.pid) - before <= 64 + 8
    assert daemon.status()["devices"][0]["cache_bytes"] == 8 * MIB


@on_standin
def test_a_driver_that_never_starts_is_an_error_and_holds_up_no_other_loader(card, tmp_path):
    daemon = serve(tmp_path, prelude="from h5prefetch.gpu import driver; driver.START_SECONDS = 1")
    data = numbered(id_file(tmp_path / "a.h5", 16, WIDTH))
    card.set(hung_pid=daemon.process.pid)
    with pytest.raises(h5prefetch.Error, match="CUDA did not start"):
        next(iter(on_device(data)))
    check_epoch(Loader(data, 8), 16)


@on_standin
def test_a_users_daemons_share_the_default_budget(tmp_path):
    data, daemons = id_file(tmp_path / "a.h5", 8), []
    for _ in range(2):
        daemons.append(serve(tmp_path, device="10%", env={"XDG_RUNTIME_DIR": str(tmp_path)}))
        list(on_device(Dataset(data, "x")))
    for daemon in daemons:
        until(lambda daemon=daemon: daemon.status()["devices"][0]["bytes_limit"] <= (1 << 30) / 20)


@on_standin
def test_gpus_are_matched_by_uuid(tmp_path):
    daemon = serve(tmp_path, env={"CUDA_VISIBLE_DEVICES": "1"})
    data = numbered(id_file(tmp_path / "a.h5", 16, WIDTH))
    check_epoch(on_device(data, device="cuda:1"), 16)
    assert [each["uuid"] for each in daemon.status()["devices"]] == [Gpu.at(1).uuid]
    with pytest.raises(h5prefetch.Error, match="CUDA_VISIBLE_DEVICES"):
        next(iter(on_device(data, device="cuda:0")))


@on_standin
def test_each_obstacle_is_named_and_the_daemon_goes_on(card, tmp_path):
    daemon = serve(tmp_path, device="8MiB")
    data = numbered(id_file(tmp_path / "a.h5", 1024, WIDTH))

    def refused(kind, words, *arguments, **options):
        with pytest.raises(kind, match=words) as caught:
            next(iter(on_device(data, *arguments, **options)))
        assert isinstance(caught.value, h5prefetch.Error)

    sys.modules["cupy"] = None
    check_epoch(Loader(data, 64), 1024)
    assert card.contexts() == 0, "host batches start CUDA in neither process"
    refused(ImportError, r"\.\[cuda13\]", output=None)
    refused(RuntimeError, "no cuda:7", device="cuda:7")
    card.set(exclusive=1)
    refused(RuntimeError, "nvidia-smi -c DEFAULT")
    card.set(exclusive=0, vmm=0)
    refused(RuntimeError, "pin_memory=True")
    card.set(vmm=1)
    refused(MemoryError, "16.* MiB of GPU memory.*--device-cache", 1024)
    card.set(memory=MIB)
    refused(RuntimeError, "out of memory")
    assert daemon.status()["devices"][0]["bytes_used"] == 0
    card.set(memory=2 * MIB)
    check_epoch(on_device(data), 1024)


@on_standin
def test_a_crowded_card_gives_up_the_cache_and_not_the_loader(card, tmp_path):
    daemon = serve(tmp_path)
    a, b = (numbered(id_file(tmp_path / f"{n}.h5", 512, WIDTH)) for n in "ab")
    for data, memory, cached in ((a, 1 << 30, 8 * MIB), (b, 4 * MIB, 0)):
        card.set(memory=memory)
        with on_device(data) as loader:
            check_epoch(loader, 512)
        until(lambda: (gpu := daemon.status()["devices"][0])["bytes_used"] == gpu["cache_bytes"])
        assert daemon.status()["devices"][0]["cache_bytes"] == cached


@on_standin
def test_load_compute_write_reuses_the_same_memory(card, tmp_path):
    serve(tmp_path, "8MiB", "8MiB")
    data, gpu = Dataset(id_file(tmp_path / "a.h5", 1024, WIDTH), "x"), Gpu.at(0)
    scratch, marks = DeviceArray.empty(gpu, (16, WIDTH), "i4"), []
    with (
        on_device(data, 16) as loader,
        h5prefetch.Writer(tmp_path / "out.h5", "y", length=len(data)) as writer,
    ):
        for batch in loader:
            gpu.copy_on_device(scratch.pointer, batch.pointer, batch.nbytes, DEFAULT_STREAM)
            writer.append(scratch)
            marks.append((card.mapped(), batch.pointer))
    assert len({mapped for mapped, _ in marks[16:]}) == 1
    assert len({pointer for _, pointer in marks}) <= 8
    assert ids(h5prefetch.read(tmp_path / "out.h5", "y")) == list(range(1024))


@on_standin
def test_loaders_that_crowd_each_other_on_the_host_lose_no_row(tmp_path):
    serve(tmp_path, "3MiB", "32MiB")
    rows = np.arange(300)
    values = rows.astype("i4")[:, None].repeat(WIDTH, 1)
    file = write(tmp_path / "a.h5", x=(values, GZIP), name=rows.astype("S3"))
    data, loops, seen = Dataset(file, ("x", "name")), [], []
    for seed in range(3):  # Each newcomer rewinds the others' windows.
        loader = on_device(data, 20, shuffle=True, seed=seed, transform=list, num_workers=seed)
        loops.append(itertools.chain(loader, loader))
        seen += [next(loop) for loop in loops]
    seen += [batch for batches in itertools.zip_longest(*loops) for batch in batches if batch]
    assert all(ids(x) == name.astype(int).tolist() for x, name in seen)
    assert np.bincount([row for x, _ in seen for row in ids(x)]).tolist() == [6] * 300


def die_in_mid_epoch(file):
    for _ in on_device(Dataset(file, "x")):
        os.kill(os.getpid(), signal.SIGKILL)


@on_standin
def test_a_killed_client_leaves_only_a_cache_that_is_right(card, tmp_path):
    daemon = serve(tmp_path)
    file = id_file(tmp_path / "a.h5", 512, WIDTH, **GZIP)
    assert spawn(die_in_mid_epoch, file).wait() == -signal.SIGKILL
    until(lambda: card.allocated() == 8 * MIB and not card.registered())
    check_epoch(on_device(numbered(file), shuffle=True), 512)
    assert daemon.status()["devices"][0]["cache_bytes"] == 8 * MIB


@on_standin
def test_remote_rows_go_by_way_of_the_host(card, tmp_path):
    serve(tmp_path, device="2MiB")
    id_file(tmp_path / "a.h5", 64, WIDTH)
    url = f"{WebServer(tmp_path).url}/a.h5"
    with on_device(numbered(url), 16) as loader:
        check_epoch(loader, 64)
    assert h5prefetch.read(url, "x", device="cuda", output="dlpack").to_host()[9, 0] == 9
