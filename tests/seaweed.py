"""A real S3 server: SeaweedFS, which the Makefile installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import urllib3
from daemons import until
from obstore.store import S3Store
from web import KEYS, free_ports

PROGRAM = Path(os.environ.get("SEAWEEDFS") or Path(sys.prefix, "seaweedfs/bin/weed"))
STRANGER = {"access_key_id": "stranger", "secret_access_key": "hush-other-key"}
"""Sound keys that may read nothing."""


class Seaweed:
    def __init__(self, folder, volume_mib=64):
        roles = [f"{role}.port{kind}" for role in _ROLES for kind in ("", ".grpc")]
        ports = dict(zip(roles, free_ports(len(roles)), strict=True))
        (folder / "users.json").write_text(json.dumps({"identities": _IDENTITIES}))
        flags = {
            **ports,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "dir": folder,
            "s3": "true",
            "s3.config": folder / "users.json",
            "filer.localSocket": folder / "f.sock",
            "s3.localSocket": folder / "s.sock",
            "s3.port.iceberg": 0,
            "master.volumeSizeLimitMB": volume_mib,
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "master.electionTimeout": "200ms",
        }
        command = [PROGRAM, "server", *(f"-{name}={value}" for name, value in flags.items())]
        self._log, self._ports = folder / "log", ports.values()
        with open(self._log, "wb") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log
            )
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.filer = f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"
        self.options = {"endpoint": self.endpoint, **KEYS}
        try:
            until(lambda: self._listens(ports["s3.port"]), "SeaweedFS to start")
            filer = f"http://127.0.0.1:{ports['filer.port']}"
            assert urllib3.request("POST", f"{filer}/buckets/bucket/").status == 201
        except BaseException:
            self.close()
            raise
        self.store = S3Store("bucket", **self.options, client_options={"allow_http": True})

    def sockets(self):
        return psutil.Process(self.process.pid).net_connections()

    def close(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def _listens(self, port):
        assert self.process.poll() is None, self._log.read_text()
        return any(each.laddr.port == port for each in self.sockets())


def _identity(keys, actions):
    credentials = {"accessKey": keys["access_key_id"], "secretKey": keys["secret_access_key"]}
    return {"name": keys["access_key_id"], "credentials": [credentials], "actions": actions}


_ROLES = ("master", "volume", "filer", "s3")
_IDENTITIES = [_identity(KEYS, ["Admin"]), _identity(STRANGER, ["Read:elsewhere"])]
