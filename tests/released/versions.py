"""The two versions under comparison, and how to run them on a made-up host."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Version:
    name: str
    binary: Path
    source: Path

    def run(self, *arguments, env=None, stdin=""):
        return subprocess.run(
            [self.binary, *arguments],
            env=env or {},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            check=False,
        )

    def json(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.stdout, f"{self.name} exited with {done.returncode}: {done.stderr}"
        return json.loads(done.stdout)

    def report(self, host, *options, env=None):
        return self.json("check", "--json", *host.options, *options, env=env)

    def save_reports(self, hosts, folder: Path):
        folder.mkdir()
        for host in hosts:
            text = self.run("check", "--json", *host.options).stdout
            (folder / f"{host.name}.json").write_text(text)
        return folder

    @contextlib.contextmanager
    def serve(self, host, *options, env=None):
        """A daemon that has finished its first cycle."""
        # Not under pytest's folder, because a socket's path has at most 107 bytes.
        with tempfile.TemporaryDirectory() as folder:
            log, path = Path(folder, "log"), Path(folder, "sock")
            listen = ["--web.listen-address=127.0.0.1:0", f"--web.socket={path}"]
            with log.open("w") as stderr:
                command = [self.binary, "serve", *listen, *host.options, *options]
                process = subprocess.Popen(command, env=env or {}, stderr=stderr)
            try:
                daemon = Daemon(process, path, log)
                daemon.wait_for_report()
                yield daemon
            finally:
                process.kill()
                process.wait()


class Daemon:
    def __init__(self, process, socket_path: Path, log: Path):
        self.process, self.socket, self.log = process, socket_path, log

    @property
    def addresses(self):
        return re.findall(r"://(127\.0\.0\.1:\d+)", self.log.read_text())

    def wait_for_report(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                if self.ask("/healthz").status == 200:
                    return
            time.sleep(0.02)
        raise AssertionError(f"the daemon has no report:\n{self.log.read_text()}")

    def ask(self, target, method="GET", accept="*/*", tcp=False):
        """The response, with its body as `text`."""
        address = self.addresses[0] if tcp else "localhost"
        connection = http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)
        with contextlib.closing(connection):
            if not tcp:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(PATIENCE_SECONDS)
                connection.sock.connect(str(self.socket))
            connection.request(method, target, headers={"Accept": accept})
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, target, **options):
        return json.loads(self.ask(target, accept="application/json", **options).text)


_cache = Path(os.environ["RELEASED"])
RELEASED = Version("released", _cache / "rdma-health", _cache / "source")
TODAY = Version("today", Path(os.environ["BINARY"]), Path(__file__).parents[2])
BOTH = (RELEASED, TODAY)
# Users may still have the files of an earlier release.
FORMATS = ("9f686aa", _cache.name[:7])


def shipped(commit: str, path: str) -> str:
    """A file as that commit had it."""
    return subprocess.check_output(["git", "show", f"{commit}:{path}"], cwd=TODAY.source, text=True)
