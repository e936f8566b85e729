"""`h5prefetch inspect`, `bench` and `demo`."""

import os
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch import Dataset, Loader
from h5prefetch.cli.main import main


@pytest.fixture
def command(daemon, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")

    def command(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return command


def table(output):
    rows = [re.split(r"  +", line) for line in output.partition("\n\n")[0].splitlines()[1:]]
    return {name: cells for name, *cells in rows}


def test_inspect_lists_how_each_dataset_is_stored_and_read(command, file):
    with h5py.File(id_file(file, 128, chunks=(4, 8), shuffle=True, compression=4), "a") as handle:
        handle["g/big"] = np.ones(2, ">f4")
        handle["g/links"] = np.array([handle.ref], h5py.ref_dtype)
        for n in range(5):
            handle.create_dataset(f"text{n}", (1,), h5py.string_dtype())
    output = command("inspect", file)
    rows = table(output)
    assert rows["/x"] == [
        "(128, 8)",
        "int32",
        "4 KiB",
        "(4, 8)",
        "shuffle, deflate",
        "direct",
        "once",
    ]
    assert rows["/y"] == ["(128,)", "int64", "1 KiB", "contiguous", "-", "direct", "none"]
    assert rows["/g/big"][1] == "float32 big-endian"
    assert (rows["/text0"][1], rows["/text0"][5]) == ("string", "fallback")
    assert "\n/g/links: HDF5 references" in output
    assert "\n/text0, /text1, /text2 and 2 more: read through h5py" in output
    assert list(table(command("inspect", file, "/g"))) == ["/g/big", "/g/links"]


def test_inspect_foretells_the_cost_of_a_shuffle(command, start_daemon, file):
    id_file(file, 8000, width=1000, chunks=(200, 250), compression="lzf")
    daemon = start_daemon("8MiB", "--disk-cache", 0)
    output = command("inspect", file, "x")
    assert "200 samples share each chunk" in output
    assert 'shuffle="chunks"' in output
    with Loader(Dataset(file, "x"), 16, shuffle=True) as loader:
        for _ in loader:
            pass
    measured = daemon.status()["chunks_decoded"] / 160
    assert measured / 3 < float(table(output)["x"][-1]) < measured * 3


@pytest.mark.parametrize(
    ("path", "axis"), [("x", 0), ("x", -1), ("text", 0), ("arrays", 1), ("caf\udce9", 0)]
)
def test_bench_compares_both_sides_and_says_where_the_time_goes(command, file, path, axis):
    with h5py.File(id_file(file, 100, compression="gzip"), "a") as handle:
        handle["text"], handle[b"caf\xe9"] = ["a", "bc"], [np.nan, 1]
        handle.create_dataset("arrays", (2,), ("i2", 3))[:] = [[1, 2, 3], [4, 5, 6]]
    output = command("bench", file, path, "--axis", axis)
    for words in ("\nh5py  ", "\nh5prefetch  ", "values agree", "\ndecoding ", "Bottleneck: "):
        assert words in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inspect", "no.h5"], "no.h5"),
        (["inspect", "a.h5", "emptx"], "did you mean 'empty'"),
        (["bench", "a.h5", "empty"], "no samples"),
        (["bench", "a.h5", "scalar"], "single value"),
        (["bench", "a.h5", "empty", "--axis", 1], "axis 1 is out of range"),
    ],
)
def test_a_mistake_ends_with_one_line(command, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    write("a.h5", empty=np.ones(0), scalar=1)
    with pytest.raises(SystemExit, match=f"^h5prefetch: .*{words}.*$"):
        command(*arguments)


def test_the_demo_prints_both_rates_without_torch(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "import sys, h5prefetch.cli.main as cli; cli.main(); sys.exit('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "demo"], text=True)
    assert re.findall(r"^(\w+) +[\d.]+ s +[\d,.]+ samples/s", output, re.M) == [
        "h5py",
        "h5prefetch",
    ]
    assert "values agree" in output
    assert "Decodes of each chunk: 1.0." in output
    assert not list(tmp_path.iterdir())


def doctor(**variables):
    command = [sys.executable, "-m", "h5prefetch", "doctor"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, {line[:12].strip(): line[12:] for line in done.stdout.splitlines()}


def test_the_doctor_describes_the_service_and_reads_from_end_to_end(start_daemon):
    daemon = start_daemon("8MiB", "--disk-cache", 0)
    code, lines = doctor()
    assert code == 0, lines
    assert f"h5py {h5py.__version__}" in lines["Packages"]
    assert f"a service on {daemon.socket}" in lines["Daemon"]
    assert lines["Disk cache"].startswith("off: ")
    assert lines["Test read"].startswith("2,048 shuffled gzip rows came back right")


def test_the_doctor_goes_on_past_what_is_broken_and_fails():
    code, lines = doctor(H5PREFETCH_HOST_CACHE="plenty")
    assert code == 1
    assert "H5PREFETCH_HOST_CACHE=plenty" in lines["Settings"].split()
    assert re.match("FAILED: .*plenty", lines["Test read"])
