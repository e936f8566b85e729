import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import until
from processes import FIELDS, children, is_alive

import h5prefetch
from h5prefetch.client.endpoint import fetch_status

# Every place where a client looks by default is moved into the test's own folder.
JOB = """
import os, sys
{before}
import h5prefetch
from h5prefetch.user import progress
from h5prefetch.wire import addresses
from h5prefetch.client.endpoint import Endpoint, fetch_status
path, folder = sys.argv[1:]
progress.DELAY_SECONDS = 1e9  # Or a slow start would add lines to the log.
addresses.SYSTEM_SOCKET = folder + "/system.sock"
addresses.private_directory = lambda: folder + "/private"
print("loaded", flush=True)
input()
try:
    data = h5prefetch.Dataset(path, ("x", "y"))
except h5prefetch.Error as error:
    sys.exit(print(isinstance(error, ValueError), error))
def report():
    own = Endpoint.find(None)
    status = fetch_status(own.path or addresses.private_socket(own.process_job))
    print(status.pid, status.private, status.host_bytes_limit, status.threads, flush=True)
seen = []
for x, y in h5prefetch.Loader(data, 64, shuffle=True, shard=(0, 1)):
    if not seen:
        report()
        while sys.stdin.readline():
            report()
    assert (x == y[:, None]).all()
    seen += y.tolist()
assert sorted(seen) == list(range(len(data)))
"""


@pytest.fixture
def start_job(run_script, id_path, folder):
    def start(before="", env=None, wait=False, **options):
        env = {"XDG_RUNTIME_DIR": str(folder)} | (env or {})
        job = run_script(JOB.format(before=before), id_path, folder, env=env, **options)
        assert job.line() == "loaded"
        if not wait:
            job.go()
        return job

    return start


def leftovers(folder):
    return os.listdir(folder / "private")


def test_racing_ranks_share_one_daemon_that_lasts_as_long_as_they_do(start_job, folder):
    launcher = {"MASTER_ADDR": "node", "MASTER_PORT": "1", "WORLD_SIZE": "3"}
    ranks = [start_job(env=launcher | {"RANK": str(rank)}, wait=True) for rank in range(3)]
    for rank in ranks:
        rank.go()
    (pid,) = {int(rank.line().split()[0]) for rank in ranks}
    assert [child for rank in ranks for child in children(rank.pid)] == [pid]
    ranks.sort(key=lambda rank: not children(rank.pid))

    log = ranks[0].finish()[1] + ranks[1].finish()[1]
    # Asking for the status does not make this process one of its clients.
    (socket,) = folder.glob("private/*.sock")
    assert fetch_status(str(socket)).pid == pid
    family = [pid, *children(pid)]
    log += ranks[2].finish()[1]
    assert log.count("private daemon") == 1, log
    assert len(log.splitlines()) == 1, log
    until(lambda: not any(map(is_alive, family)), "the daemon and its workers to end")
    assert not leftovers(folder)


def test_separate_jobs_have_their_own_daemons_and_settings(start_job, folder):
    (folder / "c.toml").write_text('[cache]\nhost = "48MiB"\n[io]\nthreads = 3')
    from_file = {"H5PREFETCH_CONFIG": "c.toml"}
    first = start_job(env=from_file, cwd=folder)
    first.line()
    second = start_job(env=from_file | {"H5PREFETCH_HOST_CACHE": "8 MiB"}, cwd=folder)
    other = second.line().split()
    first.go()  # With both daemons up.
    one = first.line().split()
    assert one[1:] == ["True", str(48 << 20), "3"]
    assert other[1:] == ["True", str(8 << 20), "3"]
    assert one[0] != other[0]
    first.finish()
    second.finish()
    until(lambda: not leftovers(folder))


@pytest.mark.parametrize("name", ["H5PREFETCH_HOST_CACHE", "H5PREFETCH_CONFIG"])
def test_a_bad_setting_is_a_value_error_that_names_it(start_job, folder, name):
    output, _ = start_job(env={name: "plenty"}).finish()
    assert output.startswith("True")
    assert name in output
    assert "plenty" in output
    assert "Traceback" not in output
    assert not leftovers(folder)


def test_a_killed_private_daemon_is_started_again(start_job, folder):
    job = start_job(env={"H5PREFETCH_HOST_CACHE": "8MiB"})
    os.kill(int(job.line().split()[0]), signal.SIGKILL)
    assert job.finish()[1].count("private daemon") == 2
    until(lambda: not leftovers(folder))


def test_killed_jobs_neither_block_the_next_nor_pile_up_files(start_job, folder):
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, None):
        job = start_job()
        pid = int(job.line().split()[0])
        assert len(leftovers(folder)) == 3
        family = [pid, *children(pid)]
        if number:
            os.kill(pid, number)
            job.process.send_signal(number)
        job.process.communicate()
        until(lambda family=family: not any(map(is_alive, family)))
    assert not leftovers(folder)


def test_it_runs_from_a_checkout_beside_files_that_hide_libraries(start_job, tmp_path):
    checkout, work = tmp_path / "a:checkout", tmp_path / "work"
    shutil.copytree(Path(h5prefetch.__file__).parent, checkout / "h5prefetch")
    with open(checkout / "h5prefetch/daemon/__init__.py", "a") as file:
        file.write(f"open({str(tmp_path / 'used')!r}, 'w').close()")
    work.mkdir()
    for name in ("h5py", "aiofiles", "imagecodecs", "tomllib"):
        (work / f"{name}.py").write_text("raise SystemExit('not the library')")
    start_job(f"sys.path.insert(0, {str(checkout)!r})", cwd=work).finish()
    assert (tmp_path / "used").exists()


def test_the_users_service_is_preferred_to_the_systems_and_to_a_private_one(
    start_job, start_daemon, folder, monkeypatch
):
    system = start_daemon()
    for suffix in ("", ".fd"):
        (folder / f"system.sock{suffix}").symlink_to(system.socket + suffix)
    monkeypatch.delenv("H5PREFETCH_SOCKET")
    assert start_job().line().split()[:2] == [str(system.process.pid), "False"]

    command = [sys.executable, "-m", "h5prefetch.cli.daemon"]
    env = os.environ | {"XDG_RUNTIME_DIR": str(folder)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as user:
        try:
            assert "serving on" in user.stderr.readline()
            job = start_job()
            assert job.line().split()[:2] == [str(user.pid), "False"]
            assert job.finish() == ("", "")
        finally:
            user.terminate()


def test_a_given_address_that_does_not_answer_is_an_error(id_path, folder, monkeypatch):
    with pytest.raises(ConnectionError, match=r"no daemon answers on .*given\.sock"):
        h5prefetch.Dataset(id_path, FIELDS, socket=folder / "given.sock")
    monkeypatch.setenv("H5PREFETCH_SOCKET", str(folder / "variable.sock"))
    with pytest.raises(h5prefetch.Error, match=r"variable\.sock"):
        h5prefetch.Dataset(id_path, FIELDS)
    assert not os.listdir(folder)
