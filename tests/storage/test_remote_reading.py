"""What works on local files works on remote ones."""

import gc
import os
import pickle
import subprocess
import sys
import time

import h5py
import hdf5plugin
import numpy as np
import pytest
from daemons import id_file, write
from processes import FIELDS, ids, is_epoch
from web import KEYS

import h5prefetch
from h5prefetch import Attr, Dataset, Field, Index, Loader

VALUES = np.random.default_rng(0).integers(0, 1000, (300, 40, 60)).astype("i4")
WORDS = np.array([b"w" * (n % 50) for n in range(300)], h5py.string_dtype())
LAYOUTS = {
    "large rows": VALUES,
    "small rows": VALUES[:, 0],
    "gzip": (VALUES, {"chunks": (1, 40, 60), "compression": "gzip", "shuffle": True}),
    "tiles": (VALUES, {"chunks": (100, 7, 9), **hdf5plugin.Zstd()}),
    "no filter": (VALUES.astype(">i2"), {"chunks": (16, 40, 30)}),
    "text": WORDS,
    "left to h5py": (VALUES[:, :4] / 7, {"chunks": (50, 4, 60), **hdf5plugin.SZ3(absolute=0.1)}),
}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return write(tmp_path_factory.mktemp("layouts") / "layouts.h5", **LAYOUTS)


def check_shuffle(data, expected):
    seen = 0
    with Loader(data, 16, shuffle=True) as loader:
        for values, numbers in loader:
            assert np.array_equal(values, expected[numbers])
            seen += len(numbers)
    assert seen == len(expected)


def test_every_layout_gives_h5pys_values(socket, server, bucket, layouts):
    (bucket / "a.h5").symlink_to(layouts)
    with h5py.File(layouts) as file:
        for name in LAYOUTS:
            data = Dataset(f"{server.url}/bucket/a.h5", (name, Index()), socket=socket)
            check_shuffle(data, file[name][()])
            assert np.array_equal(data[[7, 3]][0], file[name][()][[7, 3]])


def test_read_does_not_wait_for_a_thread_that_collects_h5py_objects(server, bucket, layouts):
    def litter(_):
        cycle = [spaces.pop()]
        cycle.append(cycle)
        del cycle
        began = time.monotonic()
        assert [[] for _ in range(20_000)]  # Enough to start a collection.
        if time.monotonic() - began > 9:  # Only the reader's timeout has ended the deadlock.
            stuck.append(True)

    (bucket / "a.h5").symlink_to(layouts)
    stuck = []
    spaces, server.meddle = [h5py.h5s.create_simple((1,)) for _ in range(200)], litter
    options = {"timeout": 10, "retries": 0}
    found = h5prefetch.read(f"{server.url}/bucket/a.h5", "gzip", storage_options=options)
    assert np.array_equal(found, VALUES)
    assert not stuck
    assert gc.isenabled()


def test_read_gives_h5pys_values(store, bucket, layouts, same):
    (bucket / "a.h5").symlink_to(layouts)
    url, options = store
    with h5py.File(layouts) as file:
        for name in LAYOUTS:
            same(h5prefetch.read(f"{url}/a.h5", name, storage_options=options), file[name][()])
            part = h5prefetch.read(f"{url}/a.h5", name, np.s_[5:200:3], storage_options=options)
            same(part, file[name][5:200:3])


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_user_block_shifts_nothing(server, bucket, libver):
    with h5py.File(bucket / "a.h5", "w", userblock_size=1024, libver=libver) as file:
        file.create_dataset("x", data=VALUES, chunks=(1, 40, 60), maxshape=(None, None, 60))
    assert np.array_equal(h5prefetch.read(f"{server.url}/bucket/a.h5", "x"), VALUES)


def test_links_and_sources_are_found_beside_the_file(daemon, store, bucket):
    (bucket / "the parts").mkdir()
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    for n in range(3):
        write(bucket / f"the parts/{n}.h5", x=VALUES[100 * n :][:100])
        source = h5py.VirtualSource(f"the parts/{n}.h5", "x", (100, 40, 60))
        layout[100 * n : 100 * n + 100] = source
    write(bucket / "whole.h5", x=VALUES)
    with h5py.File(bucket / "a.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["relative"] = h5py.ExternalLink("the parts/../whole.h5", "x")
        file["absolute"] = h5py.ExternalLink("/where/it/was/made/whole.h5", "x")
        file["missing"] = h5py.ExternalLink("gone.h5", "x")
    url, options = store
    for name in ("virtual", "relative", "absolute"):
        check_shuffle(Dataset(f"{url}/a.h5", (name, Index()), storage_options=options), VALUES)
        assert np.array_equal(h5prefetch.read(f"{url}/a.h5", name, storage_options=options), VALUES)
    with pytest.raises(FileNotFoundError, match=r"gone\.h5.*beside"):
        Dataset(f"{url}/a.h5", "missing", storage_options=options)


def test_external_storage_is_read_from_beside_the_file(daemon, server, bucket):
    raw, cut = VALUES.astype(">i4").tobytes(), 100_002
    (bucket / "1.raw").write_bytes(b"head" + raw[:cut])
    (bucket / "2.raw").write_bytes(raw[cut:])
    with h5py.File(bucket / "a.h5", "w") as file:
        external = [("1.raw", 4, cut), ("2.raw", 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", VALUES.shape, ">i4", external=external)
    url = f"{server.url}/bucket/a.h5"
    check_shuffle(Dataset(url, ("x", Index())), VALUES)
    assert np.array_equal(h5prefetch.read(url, "x", np.s_[9:, 3, ::2]), VALUES[9:, 3, ::2])


def test_local_and_remote_files_share_a_field(daemon, server, bucket, tmp_path):
    files = [id_file(bucket / f"{n}.h5", 20, 4096, first=20 * n) for n in range(3)]
    for file in files:
        with h5py.File(file, "a") as opened:
            opened.attrs["name"] = file.name
    names = [f"{server.url}/bucket/0.h5", files[1], f"{server.url}/bucket/2.h5"]
    data = Dataset(names, FIELDS | {"name": Attr("/", "name")})
    assert is_epoch(ids(Loader(data, 16, shuffle=True)), 60)
    assert pickle.loads(pickle.dumps(data))[45]["name"] == "2.h5"


def test_urls_that_differ_only_in_their_queries_are_different_files(daemon, server, bucket):
    for n in range(2):
        id_file(bucket / f"{n}.h5", 10, first=10 * n)
    contents = [(bucket / f"{n}.h5").read_bytes() for n in range(2)]

    def choose(reply):
        reply.refuse(200, contents[int(reply.target[-1])], ETag='"the same"')

    server.meddle = choose
    first, second = (f"{server.url}/download?id={n}" for n in range(2))
    assert Dataset([first, second], "y")[:].tolist() == [*range(20)]
    assert Dataset(first, ("y", Field("y", files=second)))[3] == (3, 13)
    both = h5prefetch.concat([Dataset(first, "y"), Dataset(second, "y")])
    assert np.concatenate(list(Loader(both, 20))).tolist() == [*range(20)]


def test_files_that_differ_only_in_their_queries_lead_to_different_files(daemon, server, bucket):
    with h5py.File(bucket / "a.h5", "w") as file:
        file["y"] = h5py.ExternalLink("part.h5", "y")
    parts = [id_file(bucket / f"{n}.h5", 10, first=10 * n).read_bytes() for n in range(2)]
    server.meddle = lambda reply: (
        "part" in reply.path and reply.refuse(200, parts[int(reply.query["v"])], ETag='"1"')
    )
    for _ in range(2):
        data = Dataset([f"{server.url}/bucket/a.h5?v={n}" for n in range(2)], "y")
        assert data[:].tolist() == [*range(20)]


def test_a_state_resumes_on_a_mirror(daemon, server, bucket):
    path = id_file(bucket / "a.h5", 100, chunks=(8, 8), compression="gzip")
    remote = Loader(Dataset(f"{server.url}/bucket/a.h5", FIELDS), 10, shuffle=True, seed=1)
    first = ids([next(iter(remote))])
    local = Loader(Dataset(path, FIELDS), 10, shuffle=True, seed=1)
    local.load_state_dict(remote.state_dict())
    assert is_epoch(first + ids(local), 100)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_stores_are_asked_in_their_own_way(server, bucket, scheme):
    write(bucket / "a.h5", x=VALUES)
    options = {"endpoint": server.url, "skip_signature": True, "account_name": "lab"}
    values = h5prefetch.read(f"{scheme}://bucket/a.h5", "x", storage_options=options)
    assert np.array_equal(values, VALUES)


@pytest.mark.parametrize(
    ("pattern", "found", "listed"),
    [
        ("d*/x/a.h5", [0, 1], [""]),
        ("d?/*/*.h5", [0, 3], ["", "d2/", "d2/x/", "d2/y/", "d3/"]),
        ("d[2]/**/a.h5", [0, 3], ["", "d2/"]),
        ("e[1]/*/a.h5", [2], ["", "e[1]/"]),
    ],
)
def test_a_glob_lists_only_the_folders_that_match(daemon, server, bucket, pattern, found, listed):
    for n, key in enumerate(["d2/x/a.h5", "d10/x/a.h5", "e[1]/x/a.h5", "d2/y/a.h5", "d3/a.h5"]):
        (bucket / key).parent.mkdir(parents=True, exist_ok=True)
        id_file(bucket / key, 1, first=n)
    prefixes = []
    server.meddle = lambda r: "list-type" in r.query and prefixes.append(r.query.get("prefix", ""))
    data = Dataset(f"s3://bucket/{pattern}", "y", storage_options={"endpoint": server.url, **KEYS})
    assert data[:].tolist() == found
    assert sorted(prefixes) == listed
    assert not [t for _, t, _, _ in server.log if "list-type" in t and "delimiter" not in t][1:]
    assert "delimiter" in server.log[0][1]


def test_a_fork_of_a_program_that_used_obstore_itself_reads(server, bucket, run_script):
    id_file(bucket / "a.h5", 10)
    script = run_script(
        f"""
        import os, signal, obstore.store
        options, plain = { ({"endpoint": server.url, **KEYS}) }, dict(allow_http=True)
        obstore.store.S3Store("bucket", **options, client_options=plain).head("a.h5")
        if not os.fork():
            signal.alarm(50)
            import h5prefetch
            values = h5prefetch.read("s3://bucket/a.h5", "y", storage_options=options)
            print(values.sum(), flush=True)
        else:
            os.wait()
        """
    )
    assert script.line() == "45"


def test_the_commands_take_urls(daemon, server, bucket, tmp_path):
    id_file(bucket / "a.h5", 100, chunks=(8, 8), compression="gzip")
    keys = {f"AWS_{name.upper()}": value for name, value in KEYS.items()}

    def run(command, *arguments):
        line = [command, "s3://bucket/a.h5", *arguments, "-o", f"endpoint={server.url}"]
        command = [sys.executable, "-m", "h5prefetch", *line]
        return subprocess.check_output(command, text=True, env=os.environ | keys)

    assert "(100, 8)" in run("inspect")
    assert "values agree" in run("bench", "x", "--seconds", "0.1")
    assert "holds all" in run("warm", "x", "--cache-dir", str(tmp_path / "cache"))


def test_without_the_extra_a_url_names_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    for call in (Dataset, h5prefetch.read):
        with pytest.raises(ImportError, match=r"h5prefetch\[remote\]"):
            call(f"{server.url}/bucket/a.h5", "x")


def test_a_class_that_opens_an_fsspec_file_stays_correct(daemon, server, bucket):
    import fsspec

    class Samples:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            with fsspec.open(f"{server.url}/bucket/a.h5") as raw, h5py.File(raw) as file:
                return file["x"][index]

    write(bucket / "a.h5", x=(VALUES[:20], LAYOUTS["gzip"][1]))
    batches = list(h5prefetch.DataLoader(Samples(), 5))
    assert np.array_equal(np.concatenate(batches), VALUES[:20])
