"""The objects that benchmarks put into a cluster."""

from .system import write

RESOLVED = "/run/resolver/resolved"
RESOLVER_PATH = "/api/v1/namespaces/default/pods/resolver"

# kubeadm's own Corefile, less the `disable` lines that the lab's older CoreDNS refuses.
COREFILE = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "coredns"},
    "data": {
        "Corefile": ".:53 {\nerrors\nhealth\nready\nkubernetes cluster.local in-addr.arpa ip6.arpa\n"
        "prometheus :9153\nforward . /etc/resolv.conf\ncache 30\nloop\nreload\nloadbalance\n}\n"
    },
}


def resolver(tolerations: list[str]) -> object:
    """A pod that leaves a file on its host, so that nobody has to poll the API for its result."""
    # A lookup that is refused still waits out its second, so they overlap.
    lookup = f"timeout 1 nslookup -type=a kubernetes.default.svc.cluster.local && mkdir {RESOLVED}"
    container = {
        "name": "resolver",
        "image": "docker.io/lab/busybox:1",
        "volumeMounts": [{"name": "out", "mountPath": "/run/resolver"}],
        "command": ["sh", "-c", f"until [ -e {RESOLVED} ]; do {lookup} & sleep 0.2; done"],
    }
    spec = {
        "restartPolicy": "Never",
        "tolerations": [{"key": key, "operator": "Exists"} for key in tolerations],
        "volumes": [{"name": "out", "hostPath": {"path": "/run/resolver", "type": "DirectoryOrCreate"}}],
        "containers": [container],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "resolver"}, "spec": spec}


def write_config_maps(folder: str, count: int) -> None:
    """One file each, of about 1 kB."""
    data = "".join(f"  setting-{key:02}: {'value ' * 6}end\n" for key in range(18))
    for number in range(count):
        metadata = f"metadata:\n  name: extra-{number}\n  namespace: default\n"
        write(f"{folder}/{number}.yaml", f"apiVersion: v1\nkind: ConfigMap\n{metadata}data:\n{data}")
