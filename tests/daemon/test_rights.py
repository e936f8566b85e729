"""A service gives a guest only what the guest could open. It is not root, as in the unit."""

import json
import os
import random
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest
from daemons import id_file

from h5prefetch import Dataset, Loader
from h5prefetch.storage.rights import Rights, User

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

SERVICE, GUEST, LAB, TEAM = 54320, 54321, 54322, 54323
# The one capability lets it reach an interpreter that lies under /root.
AS_SERVICE = f"""
import os, sys
if os.getuid() == 0:
    os.chown(os.path.dirname(sys.argv[2]), {SERVICE}, {SERVICE})
    os.chmod(os.path.dirname(sys.argv[2]), 0o755)
    os.execvp("setpriv", [
        "setpriv", "--reuid={SERVICE}", "--regid={SERVICE}", "--clear-groups", "--no-new-privs",
        "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", *sys.orig_argv,
    ])
"""
# It loads all its modules as root, for the same reason. Then it evaluates each line.
GUEST_SHELL = f"""
import json, os, sys, msgspec
from h5prefetch import *
from h5prefetch.client.endpoint import fetch_status
list(Loader(Dataset(sys.argv[1], ("y", Attr("/", "note"))), 4)), Dataset(sys.argv[1], "y")[0]
os.setgroups([{LAB}]), os.setgid({GUEST}), os.setuid({GUEST})
for line in sys.stdin:
    try:
        answer = eval(line)
    except Error as error:
        answer = f"{{type(error).__name__}}: {{error}}"
    print(json.dumps(msgspec.to_builtins(answer)), flush=True)
"""


def data_file(path, mode):
    with h5py.File(id_file(path, 10), "a") as file:
        file.attrs["note"] = 7
        file["hush"] = [1]
    path.chmod(mode)
    return path


@pytest.fixture
def guest(start_daemon, folder):
    (folder / "c.toml").write_text(f'[server]\nallow_groups = [{LAB}]\nroots = ["{folder}"]')
    start_daemon("64MiB", "--config", folder / "c.toml", prelude=AS_SERVICE)
    command = [sys.executable, "-c", GUEST_SHELL, data_file(folder / "open.h5", 0o644)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def is_refusal(answer):
    return str(answer).startswith(f"AccessError: user {GUEST} may not read")


def test_a_guest_learns_nothing_of_a_file_that_it_could_not_open(guest, folder):
    (folder / "home").mkdir(0o700)
    secrets = [data_file(folder / "own.h5", 0o600), data_file(folder / "home/a.h5", 0o644)]
    (folder / "raw").write_bytes(bytes(10))
    (folder / "raw").chmod(0o600)
    (folder / "home/b.h5.gz").touch()
    ways = [("links.h5", "raw"), ("home/../open.h5", "y")]
    with h5py.File(folder / "links.h5", "w") as file:
        file.create_dataset("raw", (10,), "u1", external=[("raw", 0, 10)])
        for n, secret in enumerate(secrets):
            (folder / f"{n}.h5").symlink_to(secret)
            file[f"link{n}"] = h5py.ExternalLink(secret, "y")
            file[f"group{n}"] = h5py.ExternalLink(secret, "/")
            layout = h5py.VirtualLayout((10,), "i8")
            layout[:] = h5py.VirtualSource(secret, "y", (10,))
            file.create_virtual_dataset(f"virtual{n}", layout)
            ways += [(str(secret), "y"), (f"{n}.h5", "y"), ("links.h5", f"group{n}/y")]
            ways += [("links.h5", f"link{n}"), ("links.h5", f"virtual{n}")]
    (folder / "links.h5").chmod(0o644)
    for path, name in ways:
        assert is_refusal(guest(f"Dataset({path!r}, {name!r})")), (path, name)
        assert len(np.concatenate(list(Loader(Dataset(folder / path, name), 4)))) == 10
        assert is_refusal(guest(f"Dataset({path!r}, {name!r})")), "once it is cached"
    # Nor names, from the hints in an error, nor attributes, nor which files exist.
    for path in ("own.h5", "home/a.h5", "home/b.h5", "home/none/c.h5", "home"):
        assert is_refusal(guest(f"Dataset({path!r}, 'hus')")), path
    assert "hush" not in guest("Dataset('links.h5', 'group0/hus')")
    assert "hush" not in guest("Dataset('links.h5', 'hus')")
    assert is_refusal(guest("Dataset('open.h5', ('y', Attr('/', 'note', files='own.h5')))"))
    assert "no file" in guest("Dataset('none.h5', 'y')")

    with Loader(Dataset(secrets[0], "y"), 4) as loader:
        list(loader)
        assert guest("len(list(mine := Loader(Dataset('open.h5', 'y'), 4)))") == 3
        status = json.dumps(guest("fetch_status(None)"))
    assert "open.h5:/y" in status
    assert "another user's" in status
    assert "own.h5" not in status


def test_a_right_that_is_taken_away_is_gone_from_the_caches_too(guest, folder):
    (folder / "shared").mkdir(0o755)
    for closed in (data_file(folder / "shared/a.h5", 0o644), folder / "shared"):
        assert guest("int((data := Dataset('shared/a.h5', 'y'))[3])") == 3
        assert guest("len(list(loader := Loader(data, 4)))") == 3
        closed.chmod(0o700)
        for use in ("data[3]", "list(loader)", "Dataset('shared/a.h5', 'y')"):
            assert is_refusal(guest(use)), use
        closed.chmod(0o755)


def test_a_link_that_is_turned_later_leads_to_nothing_new(guest, folder):
    size = 4 << 20
    for name, value, mode in (("mine", 1, 0o644), ("theirs", 2, 0o600)):
        (folder / name).write_bytes(bytes([value]) * size)
        (folder / name).chmod(mode)
    (folder / "raw").symlink_to("mine")
    with h5py.File(folder / "b.h5", "w") as file:
        pieces = [("raw", 0, 3), ("raw", 3, size - 3)]  # A row in two pieces is left to h5py.
        file.create_dataset("x", (4, size // 4), "u1", external=pieces)
        file.create_dataset("text", (1,), h5py.string_dtype(), external=[("raw", 0, 16)])
    (folder / "b.h5").chmod(0o644)
    assert guest("int((data := Dataset('b.h5', 'x'))[0].max())") == 1
    (folder / "raw").unlink()
    (folder / "raw").symlink_to("theirs")
    answer = guest("int(data[3].max())")
    assert answer == 1 or is_refusal(answer)
    (folder / "theirs").chmod(0o644)
    assert "variable-length" in guest("Dataset('b.h5', 'text')")


def set_rights(path, rng):
    os.chown(path, rng.choice([0, 0, GUEST]), rng.choice([0, LAB, TEAM]))
    bits = [0, 1, 4, 5, 5, 7]
    path.chmod(sum(rng.choice(bits) << shift for shift in (0, 3, 6)))
    if rng.random() < 0.5:
        named = [(2, GUEST), (2, GUEST + 9), (8, LAB), (8, TEAM)]
        entries = [(1, 0), (4, 0), (16, 0), (32, 0), *rng.sample(named, rng.randrange(4))]
        acl = [struct.pack("<HHI", tag, rng.choice(bits), who) for tag, who in sorted(entries)]
        try:
            os.setxattr(path, "system.posix_acl_access", struct.pack("<I", 2) + b"".join(acl))
        except OSError:
            pytest.skip("this file system has no ACLs")


def outcome(rights, path):
    try:
        assert rights.look_up(path)[0] == os.path.realpath(path)
    except OSError as error:
        return 13 if isinstance(error, PermissionError) else error.errno
    return 0


def test_rights_are_the_kernels_own_over_modes_acls_and_symlinks(folder):
    rng, paths = random.Random(0), []
    (folder / "loop").symlink_to("loop")
    for n in range(300):
        (inner := folder / str(n)).mkdir()
        (inner / "file").touch()
        (inner / "link").symlink_to(f"../{n // 2}/file")
        (inner / "into").symlink_to(folder / str(n // 3))
        set_rights(inner / "file", rng)
        set_rights(inner, rng)
        names = ("file", "link", "into/file", "into/../0//./file", "none", "file/", "../loop")
        paths += [os.fsencode(f"{inner}/{name}") for name in names]
    code = (
        f"import os, sys\nos.setgroups([{LAB}]), os.setgid({GUEST}), os.setuid({GUEST})\n"
        "for path in sys.stdin.read().split():\n"
        "    try: print(os.close(os.open(path, os.O_RDONLY)) or 0)\n"
        "    except OSError as error: print(error.errno)"
    )
    kernel = subprocess.check_output([sys.executable, "-c", code], input=b" ".join(paths)).split()
    rights = Rights(User(GUEST, frozenset([GUEST, LAB])))
    ours = [outcome(rights, path) for path in paths]
    rights.close()
    assert dict(zip(paths, ours, strict=True)) == dict(zip(paths, map(int, kernel), strict=True))
    assert ours.count(0) > 200 < ours.count(13)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([(0, b"EVERYONE@")], 0),
        ([(0, b"OWNER@"), (0, b"someone@lab")], 13),
        ([(1, b"someone@lab"), (0, b"EVERYONE@")], 13),
        ([(1, b"OWNER@"), (0, b"EVERYONE@"), (1, b"someone@lab")], 0),
    ],
)
def test_an_nfs4_acl_outranks_the_mode(folder, monkeypatch, entries, expected):
    def getxattr(path, name):
        if name != "system.nfs4_acl" or os.path.isdir(path):
            raise OSError(95, "Operation not supported")
        packed = (
            struct.pack(">IIII", kind, 0, 1, len(who)) + who + bytes(-len(who) % 4)
            for kind, who in entries
        )
        return struct.pack(">I", len(entries)) + b"".join(packed)

    monkeypatch.setattr(os, "getxattr", getxattr)
    rights = Rights(User(GUEST, frozenset()))
    assert outcome(rights, bytes(data_file(folder / "a.h5", 0o644))) == expected
    rights.close()
