"""The everyday commands on one host, with some manifests and with ten times as many."""

from . import Figures
from .live import boot
from .manifests import write_config_maps
from .system import cost, run
from .tools import Tool

SIZES = [200, 2_000]
# In this order, each leaves what the next one needs.
COMMANDS = [
    "render --config assets/cluster.yaml",
    "apply --yes --prune",
    "diff",
    "apply --yes",
    "start",
    "status",
    "status --wait",
    "history",
    "images",
    "schema",
    "userdata --format cloud-init --role worker",
    "token create",
    "token list",
    "kubeconfig --user ada",
    "certs check",
    "certs renew",
    "upgrade --kubernetes-version v1.34.4 --dry-run",
    "upgrade --agents",
    "reboot --dry-run",
    "backup --output /backup.tar.gz",
    "backup --verify /backup.tar.gz",
    "support --output /support.tar.gz",
    "rotate encryption --yes",
]
# These follow once, at the larger size.
LAST = ["rotate all --yes", "reset --yes"]


def measure(tool: Tool) -> Figures:
    boot(tool)
    # This takes back the benchmark's own audit policy, which restarts the API server.
    run("bootkube render --config assets/cluster.yaml --force")
    run("bootkube apply --yes --force")
    figures: Figures = {}
    for size in SIZES:
        write_config_maps("/assets/manifests/extra", size)
        for command in COMMANDS:
            figures[f"{command} {size}"] = cost([f"bootkube {command}"]).milliseconds / 1000
        run("rm /backup.tar.gz /support.tar.gz")
    for command in LAST:
        figures[command] = cost([f"bootkube {command}"]).milliseconds / 1000
    return figures
