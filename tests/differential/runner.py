"""Runs each program in a process of its own, so that a crash or a hang fails only that one."""

import contextlib
import faulthandler
import json
import os
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from differential.chance import Chance
from differential.places import PLACES
from differential.programs import Program, let_go
from differential.service import Service

STEPS_IN_A_PROGRAM = 50


def run(seed, step_seconds):
    """The program's counts, and None; or, if it failed, no counts and all that it printed."""
    with tempfile.TemporaryDirectory(prefix="h5p-") as name:
        scratch = Path(name)
        sys.stdout.flush()
        if not (pid := os.fork()):
            _as_child(seed, step_seconds, scratch)
        try:
            # It is not reaped yet, so that the number of its group cannot pass to another.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if not status:
            return Counter(json.loads((scratch / "counts").read_text())), None
        logs = [scratch / "output", *scratch.glob("*/log")]
        return Counter(), "".join(log.read_text() for log in logs) + f"exit status {status}"


def _as_child(seed, step_seconds, scratch):
    try:
        os.setpgid(0, 0)
        with open(scratch / "output", "w") as output:
            for stream in sys.stdout, sys.stderr:
                os.dup2(output.fileno(), stream.fileno())
        faulthandler.enable()
        tempfile.tempdir = str(scratch)
        (scratch / "counts").write_text(json.dumps(_play(seed, step_seconds, scratch)))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _play(seed, step_seconds, scratch):
    def begin(step):
        print(step, end=" ", flush=True)
        faulthandler.dump_traceback_later(step_seconds, exit=True)

    chance = Chance(seed)
    (scratch / "data").mkdir()
    begin("start")
    with chance.choice(PLACES)(scratch / "data") as (folder, address):
        service = Service(chance, scratch)
        program = Program(chance, service, folder, address)
        print(service, program.files, [each.field for each in program.samples.columns], sep="\n")
        for _ in range(STEPS_IN_A_PROGRAM):
            step = program.choose()
            begin(step.__name__)
            step(program)
        begin("end")
        program.loops.clear()
        let_go(program)
        counts = program.counts + Counter(steps=STEPS_IN_A_PROGRAM)
        del program
        service.check_all_is_back()
        service.close()
    return counts
