"""How each tool does each job, with the same version, ranges, keys and CNI plugins."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Protocol

from . import manifests
from .api import ADDRESS, PORT, Client
from .system import edit, run, until, write

LAB_SETTINGS = {
    "kubernetes-version": "v1.34.3",
    "network-provider": "bridge",
    "no-network-policies": True,
    "extra-arg": "kube-proxy=--conntrack-max-per-core=0",
}
LAB_FLAGS = " ".join(f"--{key}={str(value).lower()}" for key, value in LAB_SETTINGS.items())


class Tool(Protocol):
    start: str
    # Two kubeconfigs. The scheduler is authorised by RBAC, and the administrator bypasses it.
    admin: str
    scheduler: str
    applies_while_starting: bool

    def render_commands(self, algorithm: str) -> list[str]: ...

    def prepare(self) -> None:
        """Does all that comes before `start`."""

    def adapt_to_lab(self, admin: Client) -> None:
        """Runs as soon as the API is ready."""

    def invite(self) -> None:
        """Leaves in /assets what another control-plane host needs to join."""

    def join(self) -> None: ...

    def is_settled(self) -> bool:
        """Whatever the tool asks beyond components that answer."""

    def add_api_server_flag(self, flag: str) -> None: ...

    def seconds_to_apply(self, count: int) -> float: ...

    def apply_and_diff(self, folder: str) -> tuple[str, str]:
        """The two commands, for manifests in that folder of the assets."""


class Bootkube:
    start = "bootkube start"
    admin = "/etc/kubernetes/auth/admin.kubeconfig"
    scheduler = "/etc/kubernetes/auth/scheduler.kubeconfig"
    applies_while_starting = True

    def render_commands(self, algorithm: str) -> list[str]:
        return [
            f"bootkube render --key-algorithm {algorithm} --api-servers https://{ADDRESS}:{PORT}"
            f" {LAB_FLAGS}"
        ]

    def prepare(self) -> None:
        run(*self.render_commands("ecdsa-p256"))
        # The rendered policy leaves out Leases and Events, where steady writes would hide.
        rule = {
            "level": "Metadata",
            "userGroups": ["bootkube:agents", "system:masters"],
            "verbs": ["create", "update", "patch", "delete", "deletecollection"],
        }
        edit("/assets/files/audit-policy.yaml", "rules:\n", f"rules:\n- {json.dumps(rule)}\n")

    def adapt_to_lab(self, admin: Client) -> None:
        pass

    def invite(self) -> None:
        pass

    def join(self) -> None:
        run("bootkube join --control-plane")

    def is_settled(self) -> bool:
        return subprocess.getstatusoutput("bootkube status")[0] == 0

    def add_api_server_flag(self, flag: str) -> None:
        path = "/spec/template/spec/containers/0/command/-"
        patch = json.dumps([{"op": "add", "path": path, "value": flag}], separators=(",", ":"))
        kubectl = f"kubectl --kubeconfig {self.admin} --namespace kube-system"
        run(f"{kubectl} patch daemonset kube-apiserver --type json --patch {patch}")

    def seconds_to_apply(self, count: int) -> float:
        """The time includes the cluster's own objects."""
        self.prepare()
        manifests.write_config_maps("/assets/manifests/extra", count)
        with subprocess.Popen(self.start.split(), stderr=subprocess.PIPE, text=True) as start:
            ready, seen = None, ""
            for line in start.stderr or []:
                seen += line
                if "the API is ready" in line:
                    ready = time.monotonic()
                elif ready and re.search(r"applied \d+ objects", line) and "error:" not in seen:
                    start.kill()
                    return time.monotonic() - ready
        sys.exit(f"`{self.start}` did not apply the manifests:\n{seen}")

    def apply_and_diff(self, folder: str) -> tuple[str, str]:
        # An earlier benchmark may have edited the API server.
        return "bootkube apply --yes --force", "bootkube diff"


KUBEADM_CONFIG = """\
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
controlPlaneEndpoint: {endpoint}
encryptionAlgorithm: {algorithm}
etcd: {{local: {{imageTag: 3.5.16-0}}}}
networking: {{podSubnet: 10.2.0.0/16, serviceSubnet: 10.3.0.0/24}}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {{maxPerCore: 0}}
"""

KUBELET_UNIT = """\
[Unit]
After=containerd.service
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml \
--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
--kubeconfig=/etc/kubernetes/kubelet.conf $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=1

[Install]
WantedBy=multi-user.target
"""


class Kubeadm:
    start = "kubeadm init --config /kubeadm.yaml --ignore-preflight-errors all"
    admin = "/etc/kubernetes/super-admin.conf"
    scheduler = "/etc/kubernetes/scheduler.conf"
    applies_while_starting = False

    def render_commands(self, algorithm: str) -> list[str]:
        self.configure(algorithm)
        phases = ["certs all", "kubeconfig all", "etcd local", "control-plane all"]
        return [f"kubeadm init phase {phase} --config /kubeadm.yaml" for phase in phases]

    def configure(self, algorithm: str) -> None:
        write("/kubeadm.yaml", KUBEADM_CONFIG.format(algorithm=algorithm.upper(), endpoint=f"{ADDRESS}:{PORT}"))

    def prepare(self) -> None:
        self.configure("ecdsa-p256")
        ipam = {"type": "host-local", "dataDir": "/run/cni", "subnet": "10.2.0.0/24"}
        plugins = [
            {"type": "bridge", "isDefaultGateway": True, "ipMasq": True, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": True}},
        ]
        network = {"cniVersion": "0.4.0", "name": "bench", "plugins": plugins}
        write("/etc/cni/net.d/10-bench.conflist", json.dumps(network))
        write("/etc/systemd/system/kubelet.service", KUBELET_UNIT)
        run("systemctl enable kubelet")
        # The lab's gateway drops packets silently, so a CoreDNS that starts before kube-proxy would
        # hang for 30 s. This spares kubeadm that, as bootkube's agent does by a rule of its own.
        run("ip route replace unreachable 10.3.0.0/24")

    def adapt_to_lab(self, admin: Client) -> None:
        # kubeadm keeps a Corefile that is there already.
        path = "/api/v1/namespaces/kube-system/configmaps/coredns"
        until("the Corefile is in place", lambda: admin.apply(path, manifests.COREFILE))

    def invite(self) -> None:
        key = run("kubeadm init phase upload-certs --upload-certs --config /kubeadm.yaml").split()[-1]
        write("/assets/join", run(f"kubeadm token create --print-join-command --certificate-key {key}"))

    def join(self) -> None:
        self.prepare()
        run(f"{Path('/assets/join').read_text()} --ignore-preflight-errors all")

    def is_settled(self) -> bool:
        return True

    def add_api_server_flag(self, flag: str) -> None:
        program = "    - kube-apiserver\n"
        edit("/etc/kubernetes/manifests/kube-apiserver.yaml", program, f"{program}    - {flag}\n")

    def seconds_to_apply(self, count: int) -> float:
        manifests.write_config_maps("/extra", count)
        began = time.monotonic()
        run(f"kubectl --kubeconfig {self.admin} apply --server-side --filename /extra")
        return time.monotonic() - began

    def apply_and_diff(self, folder: str) -> tuple[str, str]:
        flags = f"--kubeconfig {self.admin} --server-side --filename {folder}"
        return f"kubectl apply {flags}", f"kubectl diff {flags}"
