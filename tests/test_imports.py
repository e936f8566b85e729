import ast
from pathlib import Path

import pytest
from processes import ids, shuffled

import h5prefetch

PACKAGE = Path(h5prefetch.__file__).parent
PURE = {
    "bisect",
    "collections",
    "contextlib",
    "dataclasses",
    "enum",
    "functools",
    "heapq",
    "itertools",
}
PURE |= {"math", "mmap", "msgspec", "numpy", "operator", "typing"}
SHARED = {"arrays", "dtypes", "errors", "layout", "planning", "selection", "sizes"}


def imports(folder):
    """Top-level names, and for our own modules the first level within the package."""
    names = set()
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return {name.removeprefix("h5prefetch.").partition(".")[0] for name in names}


def test_planning_has_no_io_clock_or_threads():
    assert imports("planning") <= PURE | SHARED


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("client", {"daemon", "transfer", "h5py"}),
        ("daemon", {"client", "cli", "h5py", "pickle"}),
        ("transfer", {"client", "daemon", "h5py", "pickle"}),
        ("hdf5", {"client", "daemon", "pickle"}),
        ("memory", {"client", "daemon", "hdf5"}),
    ],
)
def test_a_layer_keeps_to_its_side(folder, barred):
    assert not imports(folder) & barred


def test_a_host_only_loop_loads_neither_h5py_nor_cuda(daemon, id_path, run_script):
    client = run_script(
        """
        import sys, h5prefetch
        list(h5prefetch.Loader(h5prefetch.Dataset(sys.argv[1], "y"), 512, shuffle=True))
        print(*sys.modules)
        """,
        id_path,
    )
    modules = set(client.line().split())
    assert "numpy" in modules
    assert "numpy.ma" not in modules, "it delays the first batch"
    assert not modules & {"h5py", "hdf5plugin", "imagecodecs", "cuda", "cupy", "kvikio", "torch"}


def test_the_daemon_leaves_h5py_to_its_workers(daemon, id_path):
    ids(shuffled(id_path))
    maps = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert "/numpy/" in maps
    assert "/h5py/" not in maps
