"""What the hooks run against here: a mock of the daemon's socket, and a stand-in for Slurm."""

import json
import os
import resource
import shutil
import socketserver
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

HERE = Path(__file__).parent
HOOKS = HERE.parents[1] / "deploy/hooks"
HANG = (0, "")
# What /bin/sh is on Debian, and on RHEL.
SHELLS = {"dash": ["/bin/dash"], "bash": ["/bin/bash", "--posix"]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        site.queries.append(query)
        answer = site.answer(query) if callable(site.answer) else site.answer
        if answer == HANG:
            site.closing.wait(30)
            return
        status, line = answer if url.path == "/v1/check" else (404, "")
        body = f"{line}\n".encode(errors="surrogateescape")
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        notice = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.site.drains.append(notice["drain"]["codes"])
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Server(socketserver.ThreadingUnixStreamServer):
    request_queue_size = 64


class Site:
    def __init__(self, root: Path, shell: list[str], curl: str | None):
        self.root, self.shell = root, shell
        self.answer = (200, "ok: all is well")
        self.queries = []
        self.drains = []
        """The codes of each drain that the daemon was told of."""
        self.closing = threading.Event()
        shutil.copytree(HERE / "stand-ins", root / "bin")
        if curl:
            (root / "bin/curl").symlink_to(curl)
        (root / "nodes").mkdir()
        (root / "comments").mkdir()
        (root / "log").touch()
        self.set_node("idle|none")
        self.settings = root / "hooks.conf"
        self.configure()
        self.server = Server(str(root / "sock"), Handler)
        self.server.site = self
        threading.Thread(target=self.server.serve_forever, args=(0.02,)).start()

    def stop_daemon(self):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()

    def configure(self, *lines: str, start: str = ""):
        ours = f"\nSOCKET={self.root}/sock\nSEARCH_PATH={self.root}/bin\n"
        self.settings.write_text(start + ours + "\n".join(lines), newline="")

    def set_node(self, line: str, name: str = "n1"):
        (self.root / "nodes" / name).write_text(line + "\n")

    def node(self, name: str = "n1") -> str:
        return (self.root / "nodes" / name).read_text().removesuffix("\n")

    def log(self) -> str:
        return (self.root / "log").read_text()

    def warnings(self) -> list[str]:
        """The messages that `journalctl -p warning` would show, less the hook's name."""
        lines = [line for line in self.log().splitlines() if " -p user.warning -- " in line]
        return [line.split(": ", 1)[1] for line in lines]

    def start(self, hook: str | Path, *arguments, memlock: int | None = None, **env: str):
        """With no PATH, as Slurm runs a prolog."""
        job = {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7", "SLURM_JOB_PARTITION": "batch"}
        hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        limit = [] if memlock is None else [shutil.which("prlimit"), f"--memlock={memlock}:{hard}"]
        return subprocess.Popen(
            [*limit, *self.shell, HOOKS / hook, *arguments, self.settings],
            env=job | {"QUEUE": "all.q", "JOB_ID": "7"} | env,
            cwd=self.root,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, hook: str | Path, *arguments, stdin: str = "", **options) -> tuple[int, str]:
        with self.start(hook, *arguments, **options) as process:
            output, _ = process.communicate(stdin, timeout=25)
        return process.returncode, output


@pytest.fixture(name="site", params=SHELLS)
def site_fixture(request):
    # pytest's own directories can be too long a path for a socket.
    with tempfile.TemporaryDirectory() as root:
        made = Site(Path(root), SHELLS[request.param], os.environ.get("HOOKS_TEST_CURL"))
        yield made
        made.stop_daemon()
