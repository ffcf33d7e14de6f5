"""A real Kubernetes control plane, from conda-forge, on the host's loopback."""

import http.client
import json
import secrets
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from . import debian
from .guests import free_ports, pid_of
from .node import CommandError, Json, wait_for
from .paths import CACHE, STATE

PACKAGES = ["etcd", "coredns", "kubernetes-helm"] + [
    f"kubernetes-{part}=1.34" for part in ("server", "node", "client")
]
DIRECTORY = STATE / "kubernetes"
KUBECONFIG = DIRECTORY / "admin.conf"
CERTIFICATE = DIRECTORY / "api.crt"
SERVICE_ADDRESS = "10.96.0.1"


def tool(name: str) -> Path:
    """Installs them all, unless the cache has them."""
    prefix = CACHE / f"kubernetes-{debian.digest(map(str.encode, PACKAGES))}"
    if not (prefix / "complete").exists():
        if not shutil.which("micromamba"):
            sys.exit("micromamba is missing: it installs Kubernetes from conda-forge")
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, "-p", prefix, *PACKAGES], check=True)
        (prefix / "complete").touch()
    return prefix / "bin" / name


def kubectl(*arguments: str, stdin: str = "", check: bool = True) -> str:
    done = subprocess.run(
        [tool("kubectl"), f"--kubeconfig={KUBECONFIG}", f"--cache-dir={DIRECTORY}", *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    if check and done.returncode:
        raise CommandError(f"kubectl {' '.join(arguments)}: {done.stderr}")
    return done.stdout


def dry_patch(token: str, path: str, change: Json) -> Json:
    """What the API server would make of it. kubectl would first need leave to get the path."""
    server = json.loads(KUBECONFIG.read_text())["clusters"][0]["cluster"]["server"]
    trust = ssl.create_default_context(cafile=CERTIFICATE)
    connection = http.client.HTTPSConnection(server.removeprefix("https://"), context=trust)
    kind = "application/strategic-merge-patch+json"
    headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
    connection.request("PATCH", f"{path}?dryRun=All", json.dumps(change), headers)
    return json.load(connection.getresponse())


def kubeconfig(port: int, token: str) -> str:
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": CERTIFICATE.name}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
    )


def spawn(name: str, *options: str) -> None:
    """Its command line holds its pid file, by which `guests.down` knows it."""
    pidfile = STATE / f"{name}.pid"
    with (STATE / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [pidfile, *options],
            executable=tool(name),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=DIRECTORY,
            start_new_session=True,
        )
    pidfile.write_text(str(process.pid))
    # Its command line is empty for a moment after Popen has returned.
    wait_for(lambda: pid_of(name), f"{name} to start (see {log.name})")


def is_ready() -> bool:
    if not pid_of("kube-apiserver"):
        raise RuntimeError(f"the API server has ended: see {STATE}/kube-apiserver.log")
    return kubectl("get", "--raw=/readyz", check=False) == "ok"


def start(taken: set[int]) -> tuple[int, str]:
    """Returns the API server's port, and an administrator's token."""
    etcd, peer, api, *_ = (port for port in free_ports(len(taken) + 3) if port not in taken)
    token = secrets.token_hex(16)
    DIRECTORY.mkdir()
    (DIRECTORY / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    KUBECONFIG.write_text(kubeconfig(api, token))
    KUBECONFIG.chmod(0o600)
    # As in a real cluster, an authority signs the server's certificate. The file holds both.
    certificates = f"""
        new='openssl req -x509 -newkey rsa:2048 -noenc -days 30'
        $new -subj /CN=lab -keyout ca.key -out ca.crt
        $new -subj /CN=api -keyout api.key -CA ca.crt -CAkey ca.key \\
            -addext basicConstraints=CA:FALSE \\
            -addext subjectAltName=IP:127.0.0.1,IP:{SERVICE_ADDRESS} | cat - ca.crt >api.crt
    """
    subprocess.run(["sh", "-ec", certificates], cwd=DIRECTORY, check=True, capture_output=True)
    spawn(
        "etcd",
        f"--listen-client-urls=http://127.0.0.1:{etcd}",
        f"--advertise-client-urls=http://127.0.0.1:{etcd}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    )
    spawn(
        "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{etcd}",
        *("--bind-address=127.0.0.1", f"--secure-port={api}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        # No node has such an address, so the server never dials a guest's from the host.
        "--kubelet-preferred-address-types=ExternalDNS",
        *("--tls-cert-file=api.crt", "--tls-private-key-file=api.key"),
        *("--token-auth-file=tokens", "--authorization-mode=RBAC", "--allow-privileged"),
        "--service-account-issuer=https://kubernetes.default.svc",
        *("--service-account-key-file=api.key", "--service-account-signing-key-file=api.key"),
        f"--service-cluster-ip-range={SERVICE_ADDRESS}/24",
        # conda-forge's etcd is too old to tell the cache that it is up to date.
        "--watch-cache=false",
        "--shutdown-watch-termination-grace-period=1s",
    )
    wait_for(is_ready, "the API server", 300)
    common = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"]
    spawn("kube-scheduler", *common)
    spawn(
        "kube-controller-manager",
        *common,
        *("--service-account-private-key-file=api.key", "--root-ca-file=ca.crt"),
        # An emulated node can be silent for long.
        "--node-monitor-grace-period=30m",
    )
    return api, token
