"""Five blank hosts become a cluster over SSH: by `bootkube apply`, or by a script of kubeadm."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import Figures
from .api import ADDRESS, PORT
from .lab import HACK, HOST, lab, on_host
from .manifests import RESOLVED
from .system import until
from .tools import LAB_SETTINGS

CONTROL_PLANE, WORKERS = [HOST, "3", "4"], ["5", "6"]
CACHE = Path(os.environ.get("LAB_DIR", "/var/lib/k8s-lab")) / "cache"
MIRROR = "http://198.18.0.1:8000"
# Where the mirror has each program, in the order in which the script takes them.
PROGRAMS = {
    "containerd": "containerd/containerd/releases/download/v1.*/*.tar.gz",
    "runc": "opencontainers/runc/releases/download/*/runc.*",
    "cni-plugins": "containernetworking/plugins/releases/download/*/*.tgz",
    "kubelet": "release/v1.34.3/bin/linux/*/kubelet",
}


def measure(tool: str, bootkube: Path) -> Figures:
    files = {name: next((CACHE / "mirror").glob(pattern)) for name, pattern in PROGRAMS.items()}
    with blank_hosts() as desk, ThreadPoolExecutor() as pool:
        command = apply(bootkube, files, desk) if tool == "bootkube" else script(files)
        watched = pool.submit(on_host, tool, "three-servers")
        began = time.time()
        subprocess.run([HACK / "lab", "outside", *command], cwd=desk, check=True, stdout=sys.stderr)
        done = time.time()
        until("a worker's pod resolves a Service", lambda: bool(resolved_at()), every=1)
        return {"five_s": max(watched.result()["at"], resolved_at()) - began, "five_done_s": done - began}


def resolved_at() -> float:
    ask = f"stat --format %.3Y {RESOLVED} 2>/dev/null || echo 0"
    return max(float(lab("exec", host, "sh", "-c", ask)) for host in WORKERS)


@contextlib.contextmanager
def blank_hosts() -> Iterator[Path]:
    """Yields a folder whose `ssh_config` logs in to them."""
    lab("destroy")
    with tempfile.TemporaryDirectory() as folder:
        desk = Path(folder)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", desk / "id"], check=True)
        (desk / "ssh_config").write_text(
            "User root\nIdentityFile id\nIdentitiesOnly yes\nUserKnownHostsFile known_hosts\n"
            "StrictHostKeyChecking accept-new\nLogLevel ERROR\n"
        )
        for host in CONTROL_PLANE + WORKERS:
            lab("create", host, "ssh")
            lab("put", host, desk / "id.pub", "/root/.ssh/authorized_keys")
            lab("put", host, HACK / "benchmarks", "/benchmarks")
            lab("exec", host, "systemctl", "start", "ssh")
        with subprocess.Popen([HACK / "lab", "mirror"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as mirror:
            try:
                yield desk
            finally:
                mirror.terminate()


def apply(bootkube: Path, files: dict[str, Path], desk: Path) -> list[str | Path]:
    programs = {name: {"sha256": hashlib.sha256(file.read_bytes()).hexdigest()} for name, file in files.items()}
    for name in programs.keys() - {"kubelet"}:
        programs[name]["version"] = files[name].parent.name
    config: dict[str, object] = {
        **LAB_SETTINGS,
        "api-servers": f"https://{ADDRESS}:{PORT}",
        "mirror": MIRROR,
        "programs": programs,
        "hosts": [
            {"ssh": f"198.18.0.{host}", "pool": "worker" if host in WORKERS else "control-plane"}
            for host in CONTROL_PLANE + WORKERS
        ],
    }
    (desk / "cluster.yaml").write_text(json.dumps(config))
    return [bootkube.resolve(), "apply", "--config", "cluster.yaml", "--ssh-config", "ssh_config", "--yes"]


def script(files: dict[str, Path]) -> list[str | Path]:
    urls = [f"{MIRROR}/{file.relative_to(CACHE / 'mirror')}" for file in files.values()]
    return [HACK / "benchmarks/kubeadm-over-ssh", CACHE / "k8s-1.34.3/bin/kubeadm", *urls]
