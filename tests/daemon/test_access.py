import os
import stat

import h5py
import pytest
from daemons import id_file
from processes import ids, is_epoch, shuffled

import h5prefetch

STRANGER, LAB, OTHER_GROUP = 54321, 54322, 54323
# It loads all its modules as root, since the interpreter may lie where others cannot read.
VISITOR = f"""
import os, socket, sys, h5prefetch
def visit():
    try:
        return sum(map(len, h5prefetch.Loader(h5prefetch.Dataset(sys.argv[1], "y"), 4)))
    except PermissionError as error:
        assert isinstance(error, h5prefetch.Error)
        return error
visit()
os.setgroups(list(map(int, sys.argv[2:])))
os.setgid({STRANGER})
os.setuid({STRANGER})
print(visit())
print(socket.socket(socket.AF_UNIX).connect_ex(os.environ["H5PREFETCH_SOCKET"]) == 0)
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@as_root
def test_by_default_only_the_owner_is_served_whatever_the_files_modes(
    start_daemon, folder, run_script
):
    daemon, path = start_daemon(umask=0), id_file(folder / "a.h5", 10)
    os.chmod(daemon.folder, 0o755)
    assert "may not connect" in run_script(VISITOR, path).line()
    for name in (daemon.socket, daemon.socket + ".fd"):
        assert stat.S_IMODE(os.stat(name).st_mode) == 0o600
        os.chmod(name, 0o666)
    assert f"does not serve user {STRANGER}" in run_script(VISITOR, path).line()


@as_root
def test_allow_groups_admits_their_members_and_nobody_else(start_daemon, folder, run_script):
    (folder / "c.toml").write_text(f'[server]\nallow_groups = [{LAB}]\nroots = ["{folder}"]')
    daemon = start_daemon("64MiB", "--config", folder / "c.toml")
    os.chmod(daemon.folder, 0o755)
    path = id_file(folder / "a.h5", 10)
    assert run_script(VISITOR, path, OTHER_GROUP, LAB).line() == "10"
    stranger = run_script(VISITOR, path, OTHER_GROUP)
    assert f"join one of the groups {LAB}" in stranger.line()
    if "system.posix_acl_access" in os.listxattr(daemon.socket):
        assert stranger.line() == "False"


def test_only_files_under_the_roots_are_served_however_they_are_reached(start_daemon, tmp_path):
    root, outside = tmp_path / "data", tmp_path / "data-private"
    root.mkdir()
    outside.mkdir()
    other = id_file(outside / "a.h5", 10)
    (outside / "raw").write_bytes(bytes(10))
    (root / "symlink.h5").symlink_to(other)
    (root / "inner.h5").symlink_to(id_file(root / "a.h5", 10))
    with h5py.File(root / "links.h5", "w") as file:
        file["external"] = h5py.ExternalLink(other, "y")
        file.create_dataset("stored", (10,), "u1", external=[(str(outside / "raw"), 0, 10)])
        layout = h5py.VirtualLayout((10,), "i8")
        layout[:] = h5py.VirtualSource(other, "y", (10,))
        file.create_virtual_dataset("virtual", layout)
    (tmp_path / "c.toml").write_text('[server]\nroots = ["data"]')
    start_daemon("64MiB", "--config", tmp_path / "c.toml")

    ways = [(path, "y") for path in (other, root / "../data-private/a.h5", root / "symlink.h5")]
    ways += [(root / "links.h5", name) for name in ("external", "stored", "virtual")]
    for path, name in ways:
        with pytest.raises(PermissionError, match="roots"):
            h5prefetch.Dataset(path, name)[0]
    assert is_epoch(ids(shuffled(root / "inner.h5")), 10)
