"""The direction of imports, read from the source. Those inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest
from processes import ids, shuffled

import h5prefetch

PACKAGE = Path(h5prefetch.__file__).parent

# A folder may import those on earlier lines. Those on one line do not import each other.
LAYERS = [
    ["errors"],
    ["model"],
    ["system", "user"],
    ["native", "wire", "conventions"],
    ["gpu"],
    ["storage"],
    ["chunks"],
    ["planner"],
    ["hdf5"],
    ["transfer"],
    ["client", "gpu.daemon"],
    ["order", "gpu.client"],
    ["dataset"],
    ["loader"],
    ["writing", "daemon", "read"],
    ["dropin"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
HEIGHTS = {name: height for height, line in enumerate(LAYERS) for name in line}
TRAINER_SIDE = {"client", "gpu.client", "order", "dataset", "loader"}
READING_SIDE = {"storage", "chunks", "planner", "hdf5", "transfer"}
PURE = {
    *("bisect", "collections", "contextlib", "dataclasses", "enum", "functools", "hashlib"),
    *("heapq", "itertools", "math", "mmap", "msgspec", "numpy", "operator", "typing"),
}


def _name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


SOURCES = {_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def _imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _own(tree):
    """The modules that the names come from. The version, a constant, ties nothing together."""
    for name in set(_imported(tree)) - {"h5prefetch.__version__"}:
        top, *parts = name.split(".")
        if top == "h5prefetch":
            candidates = (".".join(parts[:n]) for n in range(len(parts), 0, -1))
            found = (m for each in candidates for m in (each, f"{each}.__init__") if m in SOURCES)
            yield next(found, "__init__")


OWN = {module: set(_own(tree)) for module, tree in SOURCES.items()}
FOREIGN = {
    module: {name.partition(".")[0] for name in _imported(tree)} - {"h5prefetch"}
    for module, tree in SOURCES.items()
}


def folder(module):
    parts = module.split(".")
    return inner if (inner := ".".join(parts[:2])) in HEIGHTS else parts[0]


def crossings():
    return [(a, b) for a, imported in OWN.items() for b in imported if folder(a) != folder(b)]


def test_only_the_public_names_lie_loose():
    assert {module for module in SOURCES if "." not in module} == {
        *("__init__", "__main__", "errors", "read")
    }


def test_imports_between_folders_run_one_way():
    assert not [(a, b) for a, b in crossings() if HEIGHTS[folder(a)] <= HEIGHTS[folder(b)]]


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(OWN).prepare()


@pytest.mark.parametrize(
    ("these", "barred"),
    [
        ({"client", "order", "dataset", "loader"}, {"chunks", "planner", "hdf5", "transfer"}),
        ({"daemon", "gpu.daemon"}, TRAINER_SIDE),
        ({"writing"}, TRAINER_SIDE | {"wire"}),
        (READING_SIDE | {"order"}, {"wire"}),
    ],
    ids=["the trainer reads no file", "daemon", "writing", "no messages"],
)
def test_a_folder_keeps_to_its_side(these, barred):
    assert not [(a, b) for a, b in crossings() if folder(a) in these and folder(b) in barred]


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        ({"h5py", "hdf5plugin"}, {"hdf5", "writing", "dropin", "cli"}),
        ({"zmq"}, {"wire"}),
        ({"cuda", "cupy"}, {"gpu", "gpu.client", "gpu.daemon"}),
        ({"kvikio"}, {"storage"}),
    ],
    ids=["h5py", "zmq", "cuda", "kvikio"],
)
def test_a_library_is_known_only_where_it_belongs(libraries, allowed):
    users = {module for module, names in FOREIGN.items() if names & libraries}
    assert users
    assert not {module for module in users if folder(module) not in allowed}


def test_only_the_trainers_own_process_unpickles():
    users = {folder(module) for module, names in FOREIGN.items() if "pickle" in names}
    assert users <= {"dropin"}


def test_the_planner_has_no_io_clock_or_threads():
    modules = [module for module in SOURCES if folder(module) == "planner"]
    assert {name for module in modules for name in FOREIGN[module]} <= PURE
    assert {folder(b) for a, b in crossings() if a in modules} <= {
        "errors",
        "model",
        "native",
        "chunks",
    }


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
    assert not [module for module in modules if module.startswith("h5prefetch.gpu")]


def test_the_daemon_leaves_h5py_to_its_workers(daemon, id_path):
    ids(shuffled(id_path))
    maps = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert "/numpy/" in maps
    assert "/h5py/" not in maps
