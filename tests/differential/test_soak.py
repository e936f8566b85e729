import subprocess
import sys
from pathlib import Path


def test_random_kills_leave_no_wrong_row_and_no_leak():
    command = [sys.executable, "-m", "benchmarks.soak", "--clients", "4", "--kills", "15"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "none wrong" in done.stdout
    assert "(0 of the daemon)" not in done.stdout
