"""Fake workers against a real control plane: their joins, a rollout, `status`, and the agent's cost."""

import json
import subprocess
import sys
import time
from pathlib import Path

from . import Figures
from .api import ADDRESS, PORT
from .idle import field
from .offline import SAMPLES, median
from .system import cost, megabytes, run, until, write

AUDITED = {"level": "Metadata", "userGroups": ["bootkube:agents", "system:masters"]}
AUDIT = {"kind": "Policy", "patch": [{"op": "add", "path": "/rules/0", "value": AUDITED}]}
MORE_PODS = {"kind": "KubeletConfiguration", "patch": {"maxPods": 120}}
KUBECTL = "kubectl --kubeconfig /assets/auth/kubeconfig"
IDLE_SECONDS = 30
FLEET_COMMANDS = [
    "diff",
    "apply --yes",
    "history",
    "token create",
    "upgrade --kubernetes-version v1.34.4 --dry-run",
    "backup --output /backup.tar.gz",
    "support --output /support.tar.gz",
]


def measure(count: str) -> Figures:
    render([AUDIT])
    run("bootkube start")

    began = time.monotonic()
    command = ["/fake-hosts", "fake-hosts", "/assets/auth/kubeconfig-kubelet", count]
    with subprocess.Popen(command) as hosts:
        try:
            await_joins(hosts, int(count))
            figures = {"joins_s": time.monotonic() - began, "join_calls": agent_calls()}
            time.sleep(IDLE_SECONDS)
            figures["idle_calls"] = agent_calls() - figures["join_calls"]
            statuses = [cost(["bootkube status"]) for _ in range(SAMPLES)]
            figures["status_s"] = median(statuses).milliseconds / 1000
            for each in FLEET_COMMANDS:
                figures[each] = cost([f"bootkube {each}"]).milliseconds / 1000
            render([AUDIT, MORE_PODS])
            figures["rollout_s"] = cost(["bootkube apply --yes"]).milliseconds / 1000
            until("every worker has the revision", lambda: at_revision(2) == int(count), every=2)
        finally:
            hosts.kill()
    agent = run("systemctl show --value --property MainPID bootkube-agent").strip()
    figures["agent_mb"] = megabytes(field(Path("/proc", agent, "status"), "VmHWM"))
    return {f"{name}_{count}": value for name, value in figures.items()}


def render(patches: list[object]) -> None:
    config = {
        "api-servers": [f"https://{ADDRESS}:{PORT}"],
        "pod-cidr": ["10.128.0.0/12"],
        "kubernetes-version": "v1.34.3",
        # No pod could start on a fake host.
        "network-provider": "none",
        "proxy-mode": "none",
        "patches": patches,
    }
    write("/cluster.yaml", json.dumps(config))
    run("bootkube render --config /cluster.yaml")


def await_joins(hosts: subprocess.Popen[bytes], count: int) -> None:
    def has_joined(number: int) -> bool:
        if hosts.poll() is not None:
            sys.exit("a fake host has failed")
        return bool(run(f"{KUBECTL} get host fake{number} --ignore-not-found"))

    for number in range(99, count, 100):
        until(f"fake{number} has joined", lambda: has_joined(number), every=1)
    until("every worker reports", lambda: at_revision(1) == count, every=1)


def at_revision(number: int) -> int:
    workers = json.loads(run("bootkube status --output json"))["workers"]
    return sum(worker["reachable"] and worker["revision"] == number for worker in workers)


def agent_calls() -> int:
    logs = Path("/var/log/kubernetes").glob("audit.log*")
    return sum(log.read_text().count('"username":"bootkube:') for log in logs)
