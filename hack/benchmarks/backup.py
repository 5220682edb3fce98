"""A backup of a 1 GB etcd, beside `etcdctl snapshot save` and `gzip -1`."""

import base64
import os
import subprocess
from pathlib import Path

from . import Figures
from .system import cost, run, until

TLS = "/etc/kubernetes/tls"
ETCDCTL = (
    f"etcdctl --endpoints https://127.0.0.1:2379 --cacert {TLS}/etcd/ca.crt"
    f" --cert {TLS}/etcd-client.crt --key {TLS}/etcd-client.key"
)
COMMANDS = {
    "bootkube": ["bootkube backup"],
    "etcdctl": [f"{ETCDCTL} snapshot save /var/snapshot", "gzip -1 /var/snapshot", "sync /var/snapshot.gz"],
}


def measure(tool: str) -> Figures:
    wait_for_the_first()
    for number in range(1_000):
        # It compresses by a quarter, between encrypted Secrets and other objects.
        value = base64.b64encode(os.urandom(750_000))
        put = f"{ETCDCTL} put /ballast/{number}".split()
        subprocess.run(put, input=value, check=True, stdout=subprocess.DEVNULL)
    run("sync")
    milliseconds, megabytes = cost(COMMANDS[tool])
    return {"backup_s": milliseconds / 1000, "backup_mb": megabytes}


def wait_for_the_first() -> None:
    """A new cluster takes it by itself, a minute after its start."""
    until("the first backup is taken", lambda: any(Path("/var/backups/bootkube").glob("*.gz")), every=1)
