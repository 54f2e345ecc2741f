"""A real S3 server on loopback: SeaweedFS, as ``make s3-server`` installs it."""

import os
import secrets
import subprocess
from pathlib import Path

import pyarrow.fs

from testbed.cluster import REPOSITORY, end_with_parent, free_ports, wait_until

WEED = REPOSITORY / ".tools" / "seaweedfs" / "bin" / "weed"
BUCKET = "runs"


class S3Server:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self._process: subprocess.Popen[bytes] | None = None
        self._keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
        folder.mkdir(parents=True, exist_ok=True)
        self.filesystem = pyarrow.fs.S3FileSystem(
            endpoint_override=f"127.0.0.1:{self._ports['s3.port']}",
            scheme="http",
            region="us-east-1",
            access_key=self._keys["AWS_ACCESS_KEY_ID"],
            secret_key=self._keys["AWS_SECRET_ACCESS_KEY"],
            allow_bucket_creation=True,
        )

    def start(self) -> None:
        """Start, or start again with the same data and ports."""
        command = [str(WEED), "server", "-s3", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]
        command += ["-volume.preStopSeconds=0", "-master.electionTimeout=1s"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        with (self._folder / "log.txt").open("ab") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self._folder,
                env={**os.environ, **self._keys},
                stdout=log,
                stderr=log,
                preexec_fn=end_with_parent,
            )
        wait_until(self._accepts_writes, 120)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _accepts_writes(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            raise RuntimeError(f"SeaweedFS ended:\n{(self._folder / 'log.txt').read_text()[-2000:]}")
        try:
            self.filesystem.create_dir(BUCKET)
            with self.filesystem.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(bytes(1 << 20))
        except OSError:
            return False
        return True
