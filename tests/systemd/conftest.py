"""A Debian virtual machine, with both units installed by the commands of docs/service.md.

It is emulated, so the commands that need no running systemd are run beforehand, in a chroot.
"""

import base64
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import id_file

ROOT = Path(__file__).parents[2]
BASE = Path(sys.prefix, "debian")
PACKAGES = (
    "systemd-sysv,dbus,dbus-user-session,libpam-systemd,udev,procps,kmod,python3-venv,"
    "linux-image-cloud-amd64"
)
KERNEL = "root=/dev/vda rw quiet console=ttyS0 systemd.default_timeout_start_sec=600"
# Each line that arrives is a command in base64. Each line back is its status and its output.
SHELL = """\
[Service]
ExecStart=/bin/sh -c 'stty -F /dev/ttyS1 raw -echo; exec </dev/ttyS1 >/dev/ttyS1; echo up; \\
  while read -r line; do echo $$line | base64 -d >/run/command; \\
  sh -e /run/command </dev/null >/run/output 2>&1; echo $$? $$(base64 -w0 /run/output); done'
[Install]
WantedBy=multi-user.target
"""


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def documented():
    """The commands for one user and for a whole node: those for the chroot, and the rest."""
    section = (ROOT / "docs/service.md").read_text().partition("## systemd")[2]
    for block in re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]:
        lines = block.replace("'.[cuda13]'", "h5prefetch").replace(" USER", " member").splitlines()
        live = [line for line in lines if line.startswith(("systemctl", "loginctl"))]
        yield "\n".join(line for line in lines if line not in live), "\n".join(live)


class Machine:
    def __init__(self, connection):
        self._lines = connection.makefile("rwb", 0)
        assert self._lines.readline() == b"up\n"

    def attempt(self, command, user=None):
        if user:
            runtime = f"export XDG_RUNTIME_DIR=/run/user/$(id -u); {command}"
            command = f"runuser -l {user} -c {shlex.quote(runtime)}"
        self._lines.write(base64.b64encode(command.encode()) + b"\n")
        status, _, output = self._lines.readline().partition(b" ")
        return int(status), base64.b64decode(output).decode().strip()

    def run(self, command, user=None):
        status, output = self.attempt(command, user)
        assert status == 0, output + self.attempt("journalctl -t h5prefetchd -n 40")[1]
        return output


def prepare(root):
    if not (BASE / "done").exists():
        shutil.rmtree(BASE, ignore_errors=True)
        run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", BASE)
        (BASE / "done").touch()
    run("cp", "-a", BASE, root)
    source = root / "source"
    for name in ("configs", "systemd"):
        shutil.copytree(ROOT / name, source / name)
    shutil.copy(Path(__file__).with_name("job.py"), source)
    pip = sys.executable, "-m", "pip", "--quiet"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", source, ROOT)
    theirs = "--python-version=3.11", "--only-binary=:all:"
    run(*pip, "download", *theirs, "--dest", source, *source.glob("*.whl"))
    (root / "data").mkdir()
    id_file(root / "data/ids.h5", 4096, 1024, chunks=(32, 1024), compression="gzip")
    id_file(root / "data/closed.h5", 10).chmod(0o600)
    (root / "etc/systemd/system/commands.service").write_text(SHELL)

    def inside(commands, user="root"):
        setting = "export PIP_NO_INDEX=1 PIP_FIND_LINKS=/source; cd /source; set -e"
        shell = "/sbin/runuser", "-l", user, "-c", f"{setting}\n{commands}"
        run("chroot", root, *shell, env={"PATH": os.environ["PATH"]})

    inside("for name in member stranger single; do useradd --create-home $name; done")
    inside("systemctl enable commands")
    (user, _), (system, _) = documented()
    inside(user, "single")
    inside(system)
    inside("chown h5prefetch /data/closed.h5")


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    root, image = folder / "root", folder / "image"
    prepare(root)
    run("mke2fs", "-q", "-t", "ext4", "-d", root, image, "6G")
    with socket.create_server(str(folder / "line"), family=socket.AF_UNIX) as server:
        qemu = subprocess.Popen(
            [
                *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "2G"),
                *(
                    "-nodefaults",
                    "-display",
                    "none",
                    "-drive",
                    f"file={image},format=raw,if=virtio",
                ),
                *("-kernel", next(root.glob("boot/vmlinuz-*"))),
                *("-initrd", next(root.glob("boot/initrd.img-*"))),
                *("-append", KERNEL),
                *("-serial", f"file:{folder}/console", "-serial", f"unix:{folder}/line"),
            ],
            stdin=subprocess.DEVNULL,
        )
        try:
            with server.accept()[0] as connection:
                machine = Machine(connection)
                (_, user), (_, system) = documented()
                machine.run(system)
                # As a login would. A user may linger by themselves only where polkit is installed.
                machine.run("loginctl enable-linger single; systemctl start user@$(id -u single)")
                machine.run(user.partition("loginctl")[0], "single")
                yield machine
        finally:
            qemu.kill()
            qemu.wait()
            shutil.rmtree(root)
            image.unlink()
