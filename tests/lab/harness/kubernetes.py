"""A shape of the lab: two Kubernetes nodes with containerd, joined by one rail.

They have no CNI plugin, so every pod uses its host's network, as soft-RoCE needs anyway.
"""

import json
import subprocess
from pathlib import Path
from typing import ClassVar

from . import install, job_image
from . import kubernetes_control as control
from .debian import RUNTIME_PACKAGES
from .guests import SSHD_UNIT, Cluster, await_boot, boot, free_ports
from .jobs import VERBS_JOB
from .node import Node, wait_for
from .paths import CHECKOUT

API_PORT = 6443
DNS_ADDRESS = "10.0.0.1"
IMPORT = "ctr --namespace k8s.io images import -"
# Of the package and the chart. An emulated CPU that also runs a kubelet has little to spare.
SETTINGS = {"boot_grace": "0s", "interval": "2m", "source_timeout": "2m", "trial_timeout": "2m"}

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "clusterDNS": [DNS_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "enableServer": False,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "10Mi"},
    "imageGCHighThresholdPercent": 100,
    "runtimeRequestTimeout": "10m",
    # What follows spares the emulated CPU.
    "localStorageCapacityIsolation": False,
    "nodeStatusUpdateFrequency": "1m",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "20s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
}
CONTAINERD = f"""version = 2

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{job_image.IMAGE}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  SystemdCgroup = true
"""
FILES = {
    "/etc/hosts": "127.0.0.1 localhost\n10.0.0.1 n001\n10.0.0.2 n002\n",
    "/etc/containerd/config.toml": CONTAINERD,
    # A node is not ready without such a file.
    "/etc/cni/net.d/lab.conf": '{"cniVersion": "1.0.0", "name": "lab", "type": "loopback"}',
    "/etc/kubernetes/kubelet.json": json.dumps(KUBELET),
    "/etc/kubernetes/Corefile": f"""cluster.local {{
        bind {DNS_ADDRESS}
        kubernetes {{
            kubeconfig /etc/kubernetes/admin.conf lab
        }}
    }}""",
    "/etc/systemd/system/kubelet.service": """[Service]
ExecStart=/usr/local/bin/kubelet --config=/etc/kubernetes/kubelet.json \\
    --kubeconfig=/etc/kubernetes/admin.conf --housekeeping-interval=5m
Restart=always
[Install]
WantedBy=multi-user.target
""",
    # The DaemonSet takes the usual port, beside the package that it is compared with.
    "/etc/default/rdma-health": "ARGS=--web.listen-address=127.0.0.1:10790\n"
    + "RDMA_HEALTH_KUBERNETES__NON_ROOT_PODS=true\n"
    + "".join(f"RDMA_HEALTH_{key.upper()}={value}\n" for key, value in SETTINGS.items()),
}
# The rule stands in for kube-proxy, for the one Service that pods use.
SETUP = f"""
tar --extract --touch --directory /
ip address add {control.SERVICE_ADDRESS}/32 dev lo
iptables -t nat -A OUTPUT -d {control.SERVICE_ADDRESS} -p tcp --dport 443 \\
    -j REDIRECT --to-ports {API_PORT}
systemctl --quiet enable containerd kubelet
systemctl start containerd
"""
SANDBOX = '{"Entrypoint": ["/bin/sleep", "1000000000"]}'


class Kubernetes(Cluster):
    NAMES: ClassVar[tuple[str, ...]] = ("n001", "n002")
    OPTION = "with --kubernetes"
    ONLY_RELEASE = 13
    MORE_PACKAGES = RUNTIME_PACKAGES

    @property
    def node(self) -> Node:
        """The one that cases change."""
        return self["n001"]

    @property
    def head(self) -> Node:
        return self.node

    def units(self, node: Node) -> str:
        return SSHD_UNIT + "containerd.service containerd/\nkubelet.service kubernetes/\n"

    def _boot(self, disk: Path, taken: set[int]) -> None:
        ends = [port for port in free_ports(len(taken) + 2) if port not in taken][:2]
        for number, (node, own, other) in enumerate(zip(self.nodes, ends, ends[::-1]), 1):
            link = f"udp=127.0.0.1:{other},localaddr=127.0.0.1:{own}"
            boot(node, disk, [f"mac=52:54:00:00:01:0{number},{link}"])

    def start(self, disk: Path) -> None:
        taken = {port for node in self.nodes for port in node.ports()}
        self._boot(disk, taken)
        api_port, token = control.start(taken)
        files = {path: text.encode() for path, text in FILES.items()} | {
            "/etc/kubernetes/admin.conf": control.kubeconfig(API_PORT, token).encode(),
            f"/etc/kubernetes/{control.CERTIFICATE.name}": control.CERTIFICATE.read_bytes(),
            "/usr/local/bin/kubelet": control.tool("kubelet").read_bytes(),
            "/usr/local/bin/pack-image": (CHECKOUT / "deploy/image/pack").read_bytes(),
            VERBS_JOB: install.compile_program(
                self.release, "verbs-job.c", "-libverbs", self.MORE_PACKAGES
            ),
        }
        self.each(lambda node: self._join(node, files, api_port))
        self._serve_names()
        ready = '-o=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}'
        all_ready = ["True"] * len(self.nodes)
        wait_for(
            lambda: control.kubectl("get", "nodes", ready).split() == all_ready,
            "the nodes",
            900,
            pause=2,
        )

    def _serve_names(self) -> None:
        self.node.run(
            "install /dev/stdin /usr/local/bin/coredns\n"
            "systemd-run --quiet --unit coredns coredns -conf /etc/kubernetes/Corefile",
            stdin=control.tool("coredns").read_bytes(),
            timeout=900,
        )

    def _join(self, node: Node, files: dict[str, bytes], api_port: int) -> None:
        await_boot(node)
        node.run(f"""
            [ -e /sys/class/net/eth1 ] || ip link add eth1 type dummy
            ip address add 10.0.0.{self.NAMES.index(node.name) + 1}/24 dev eth1
            ip link set eth1 up
            rdma link add rxe0 type rxe netdev eth1
        """)
        ssh, *options = node.control()
        forward = ["-O", "forward", "-R", f"{API_PORT}:127.0.0.1:{api_port}"]
        subprocess.run([ssh, *forward, *options], check=True)
        node.run(SETUP, stdin=install.archive(files), timeout=900)
        job_image.make(node)
        node.run(
            f"pack-image {job_image.IMAGE} amd64 '{SANDBOX}' {job_image.TAR} | {IMPORT}\n"
            "systemctl start kubelet",
            timeout=900,
        )


class LoneNode(Kubernetes):
    """Half the cost, for a case that needs no peer and no DNS."""

    NAMES = ("n001",)

    def _boot(self, disk: Path, taken: set[int]) -> None:
        boot(self.node, disk, [])

    def _serve_names(self) -> None:
        pass
