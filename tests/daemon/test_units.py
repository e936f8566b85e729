import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXECUTABLE = Path(sys.executable).with_name("h5prefetchd")
SCOPES = {"user": "workstation.toml", "system": "multi-gpu-node.toml"}


def unit(scope):
    """A unit's text, with this environment's daemon and the settings that it is installed with."""
    text = (ROOT / "systemd" / scope / "h5prefetchd.service").read_text()
    text = re.sub(r"(?<==)\S+/bin/h5prefetchd", lambda _: f'"{EXECUTABLE}"', text)
    return re.sub(r"(?<=--config )\S+", lambda _: f'"{ROOT / "configs" / SCOPES[scope]}"', text)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("scope", SCOPES)
def test_systemd_accepts_the_unit_without_a_warning(scope, tmp_path):
    path = tmp_path / "h5prefetchd.service"
    path.write_text(unit(scope))
    done = subprocess.run(
        ["systemd-analyze", f"--{scope}", "verify", str(path)],
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    # An unknown key or a bad value is only a warning to systemd.
    assert "h5prefetchd" not in done.stdout + done.stderr


@pytest.mark.parametrize("scope", SCOPES)
def test_the_daemon_accepts_the_units_command(scope):
    (command,) = re.findall(r"^ExecStart=(.*)$", unit(scope), re.MULTILINE)
    done = subprocess.run([*shlex.split(command), "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "[cache]" in done.stdout
