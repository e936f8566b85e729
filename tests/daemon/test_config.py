import asyncio
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from h5prefetch.daemon.config import describe, load
from h5prefetch.errors import ConfigError
from h5prefetch.system import machine

CONFIGS = Path(__file__).parents[2] / "configs"
UUID = "GPU-5f3c1b0e-7a52-4d19-9c86-2e4b8d7a6f10"
OTHER_UUID = "GPU-00000000-7a52-4d19-9c86-2e4b8d7a6f10"
MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("H5PREFETCH_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def from_text(tmp_path):
    def from_text(text, encoding="utf-8", **flags):
        path = tmp_path / "lab.toml"
        path.write_bytes(text.encode(encoding))
        return asyncio.run(load(str(path), **flags))

    return from_text


def daemon(*args):
    command = [sys.executable, "-X", "importtime", "-m", "h5prefetch.cli.daemon", *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    lines = done.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    return done, [line for line in lines if not line.startswith("import time:")], imported


def test_defaults_follow_the_machine():
    config = asyncio.run(load())
    assert config.host_cache == machine.memory_limit() // 4
    assert config.threads == machine.cores()
    assert config.device_budget(0, UUID, 1000) == 100
    assert (config.socket, config.metrics, config.allow_groups) == (None, None, ())


def test_a_flag_beats_a_variable_which_beats_the_file(from_text, monkeypatch):
    text = '[cache]\nhost = "1GiB"\n[server]\nsocket = "/file.sock"'
    assert from_text(text).host_cache == GIB
    monkeypatch.setenv("H5PREFETCH_HOST_CACHE", "2G")
    monkeypatch.setenv("H5PREFETCH_SOCKET", "/variable.sock")
    config = from_text(text)
    assert (config.host_cache, config.socket) == (2 * GIB, "/variable.sock")
    config = from_text(text, host_cache="3G", socket="/flag.sock")
    assert (config.host_cache, config.socket) == (3 * GIB, "/flag.sock")


def test_a_variable_can_name_the_file(monkeypatch):
    monkeypatch.setenv("H5PREFETCH_CONFIG", str(CONFIGS / "container.toml"))
    assert asyncio.run(load()).backend == "posix"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("H5PREFETCH_HOST_CACHE", "lots")
    with pytest.raises(ConfigError, match="H5PREFETCH_HOST_CACHE: 'lots' is not a size"):
        asyncio.run(load())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(from_text, encoding):
    assert from_text('# café\r\n[cache]\r\nhost = "8 GiB"\r\n', encoding).host_cache == 8 * GIB


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[cache]\nhots = "1G"', "[cache] hots: did you mean [cache] host?"),
        ('[cache]\nhost-cache = "1G"', "did you mean [cache] host?"),
        ("[server]\nthreads = 2", "did you mean [io] threads?"),
        ("[io]\nzzz = 2", "the keys are backend, threads, reads"),
        ('host = "1G"', "outside any section: did you mean [cache] host?"),
        ('[Cahce]\nhost = "1G"', "unknown section [Cahce]: did you mean [cache]?"),
        ('cache = "1G"', "cache is a section"),
        ("[cache]\nhost = 8GiB", "'host = 8GiB'"),
        ("[cache]\nhost = 8", '[cache] host: 8 means 8 bytes: add a unit, as "8GiB"'),
        ('[cache]\nhost = "0%"', "no room for a batch"),
        ('[cache.device]\nfirst = "1G"', "'first' names no GPU"),
        ('[cache.device]\n0 = "1G"\n"cuda:0" = "2G"', "named twice"),
        ('[cache.device]\n0 = "much"', "[cache] device: 'much' is not a size"),
        (
            '[io]\nbackend = "kvicio"',
            "[io] backend: 'kvicio' is not a backend: did you mean \"kvikio",
        ),
        ("[io]\nthreads = 0", "[io] threads: 0 is not a whole number from 1"),
        ("[io]\nreads = true", "[io] reads: True is not a whole number"),
        ("[server]\nmetrics = true", "give a port"),
        ("[server]\nmetrics = 70000", "give a port"),
        ('[server]\nroots = ["$SCRATCH/data"]', "write it out in full"),
        ('[server]\nroots = [""]', "not a name or a path"),
        ('[server]\nsocket = "tcp://node:5555"', "not a plain path"),
        ('[server]\nallow_groups = ["lab"]', "name the folders to serve"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(from_text, text, complaint):
    with pytest.raises(ConfigError) as caught:
        from_text(text)
    assert "lab.toml" in str(caught.value)
    assert complaint in str(caught.value)


def test_each_gpu_gets_its_own_size_and_a_uuid_beats_an_index(from_text):
    config = from_text(f'[cache.device]\ndefault = "50%"\n0 = "1GiB"\n"{UUID}" = "2GiB"')
    bare_uuid = UUID.removeprefix("GPU-").replace("-", "")
    assert config.device_budget(0, UUID, 16 * GIB) == 2 * GIB
    assert config.device_budget(1, bare_uuid, 16 * GIB) == 2 * GIB
    assert config.device_budget(0, OTHER_UUID, 16 * GIB) == GIB
    assert config.device_budget(1, OTHER_UUID, 16 * GIB) == 8 * GIB


def test_sizes_by_index_can_be_a_list_or_a_flag(from_text):
    for config in (
        from_text('[cache]\ndevice = ["1G", "2G"]'),
        from_text("", device_cache="0=1G, 1=2G"),
    ):
        budgets = [config.device_budget(index, UUID, 40 * GIB) for index in range(3)]
        assert budgets == [GIB, 2 * GIB, 4 * GIB]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9464", ("127.0.0.1", 9464)),
        ('":9464"', ("127.0.0.1", 9464)),
        ('"0.0.0.0:9464"', ("0.0.0.0", 9464)),
        ('"[::1]:9464"', ("::1", 9464)),
        ("false", None),
    ],
)
def test_metrics_stay_on_loopback_unless_a_host_is_named(from_text, text, address):
    config = from_text(f"[server]\nmetrics = {text}")
    assert config.metrics == address
    assert describe(from_text(describe(config))) == describe(config)


def test_paths_in_a_file_start_from_its_folder_or_from_home(from_text, tmp_path):
    config = from_text('[server]\nroots = ["données", "~/sets/"]')
    assert config.roots == (str(tmp_path / "données"), str(Path.home() / "sets"))
    assert describe(from_text(describe(config))) == describe(config)


@pytest.mark.parametrize("name", ["workstation", "multi-gpu-node", "container"])
def test_check_prints_a_shipped_file_as_settings_that_load_again(from_text, name):
    path = str(CONFIGS / f"{name}.toml")
    done, errors, _ = daemon("--config", path, "--check")
    assert (done.returncode, errors) == (0, [])
    assert from_text(done.stdout) == asyncio.run(load(path))


def test_numpy_is_not_imported_before_its_threads_are_limited():
    done, _, imported = daemon("--check", "--host-cache", "1GiB")
    assert tomllib.loads(done.stdout)["cache"]["host"] == GIB
    assert "h5prefetch.daemon.config" in imported
    assert not imported & {"numpy", "h5py", "zmq"}


def test_the_command_reports_a_bad_setting_in_one_line(tmp_path):
    done, errors, _ = daemon("--config", str(tmp_path / "absent.toml"), "--check")
    assert done.returncode == 1
    assert len(errors) == 1
    assert "absent.toml" in errors[0]
    assert "--config" in errors[0]


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "PROCESS", folder)
        return machine.memory_limit(), machine.cores()


def test_the_tightest_of_nested_v2_cgroups_counts(tmp_path):
    files = {
        "cgroup": "0::/slurm/job/step",
        "mountinfo": f"30 24 0:26 / {tmp_path}/my\\040fs rw shared:4 - cgroup2 cgroup2 rw",
        "my fs/slurm/memory.max": str(512 * MIB),
        "my fs/slurm/job/memory.max": str(256 * MIB),
        "my fs/slurm/job/cpu.max": "50000 100000",
        "my fs/slurm/job/step/memory.max": "max",
        "my fs/slurm/job/step/cpu.max": "max 100000",
    }
    assert lay_out(tmp_path, files) == (256 * MIB, 1)


def test_a_v1_cgroup_mounted_as_a_containers_root_counts(tmp_path):
    files = {
        "cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc",
        "mountinfo": f"31 24 0:27 /docker/abc {tmp_path}/memory ro - cgroup cgroup rw,memory\n"
        f"32 24 0:28 /docker/abc {tmp_path}/cpu ro - cgroup cgroup rw,cpu,cpuacct",
        "memory/memory.limit_in_bytes": str(128 * MIB),
        "cpu/cpu.cfs_quota_us": "100000",
        "cpu/cpu.cfs_period_us": "100000",
    }
    assert lay_out(tmp_path, files) == (128 * MIB, 1)


def test_without_a_limit_the_whole_machine_counts(tmp_path):
    files = {
        "cgroup": "5:memory,cpu:/",
        "mountinfo": f"31 24 0:27 / {tmp_path}/fs ro - cgroup cgroup rw,memory,cpu",
        "fs/memory.limit_in_bytes": "9223372036854771712",
        "fs/cpu.cfs_quota_us": "-1",
        "fs/cpu.cfs_period_us": "100000",
    }
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert lay_out(tmp_path, files) == (ram, len(os.sched_getaffinity(0)))
