"""Sets the lab up, and gives each tool a fresh host for each run."""

import argparse
import contextlib
import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import Figures, Runs, airgap, door, five_hosts, table
from .address import VIRTUAL
from .lab import HACK, HOST, create, lab, on_host, write
from .tools import LAB_FLAGS

WORKER = "3"
# For each tool, the hosts of one run and the benchmarks on each, in order.
HOSTS = [
    # bootkube applies manifests while it boots, so a thousand more would distort the rest.
    ("bootkube", ["render", "dry-run", "start", "flag-change", "refused-flag", "power-cut", "diff"]),
    ("bootkube", ["recover"]),
    ("bootkube", ["apply"]),
    ("bootkube", ["prune"]),
    ("bootkube", ["commands"]),
    ("bootkube", ["idle"]),
    # kubectl too meets an API server that has only just become ready.
    ("kubeadm", ["render", "start", "flag-change", "power-cut", "apply", "diff"]),
    ("bootkube", ["five-hosts"]),
    ("kubeadm", ["five-hosts"]),
    ("bootkube", ["blackout"]),
    ("kubeadm", ["blackout"]),
    ("bootkube", ["backup"]),
    ("etcdctl", ["backup"]),
    ("bootkube", ["airgap"]),
    ("skopeo", ["airgap"]),
    ("bootkube", ["scale"]),
    ("bootkube", ["door"]),
    ("haproxy", ["door"]),
    ("bootkube", ["address"]),
    ("keepalived", ["address"]),
]
# They take minutes.
ONCE = {"commands", "idle", "scale"}


def main() -> None:
    arguments = parse_arguments()
    if os.geteuid() != 0:
        sys.exit("bench: run this as root")
    runs: Runs = {tool: [] for tool, _ in HOSTS}
    try:
        for tool, figures in measure(binary(), arguments.names or list(table.ROWS), arguments.runs):
            runs[tool].append(figures)
    except subprocess.CalledProcessError as error:
        sys.exit(f"bench: `{' '.join(map(str, error.cmd))}` failed, so the table is incomplete")
    finally:
        print(table.markdown(runs))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="hack/bench",
        description="Runs bootkube and its peers in turn in the lab, and prints medians and ratios.",
        epilog="It builds dist/bootkube with hack/release, unless $BOOTKUBE names a binary.",
    )
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(table.ROWS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in table.ROWS]:
        parser.error(f"there is no benchmark {unknown[0]}: choose from {', '.join(table.ROWS)}")
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    return arguments


def binary() -> Path:
    if given := os.environ.get("BOOTKUBE"):
        if not Path(given).is_file():
            sys.exit(f"bench: $BOOTKUBE names {given}, which is not a file")
        return Path(given)
    subprocess.run([HACK / "need", "apt", "build-essential"], check=True, stdout=sys.stderr)
    subprocess.run([HACK / "release"], check=True, stdout=sys.stderr)
    return HACK.parent / "dist/bootkube"


def measure(bootkube: Path, chosen: list[str], count: int) -> Iterator[tuple[str, Figures]]:
    # Python opens files close-on-exec, so no host inherits the lock.
    with open("/run/k8s-lab.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lab("prepare")
        for run in range(1, count + 1):
            due = set(chosen) if run == 1 else set(chosen) - ONCE
            for tool, offered in HOSTS:
                if names := [name for name in offered if name in due]:
                    print(f"run {run} of {count}: {tool}", file=sys.stderr)
                    with fresh_host(bootkube):
                        yield from ((tool, benchmark(tool, name, bootkube)) for name in names)


@contextlib.contextmanager
def fresh_host(bootkube: Path) -> Iterator[None]:
    lab("destroy")
    try:
        create(HOST, bootkube)
        yield
    finally:
        lab("destroy")


def idle_cluster(tool: str, bootkube: Path) -> Figures:
    on_host(tool, "boot")
    create(WORKER, bootkube)
    write(WORKER, "/token", lab("exec", HOST, "bootkube", "token", "create"))
    lab("exec", WORKER, "bootkube", "join", "--kubeconfig", "/token")
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(on_host, tool, "idle-worker", WORKER)
        return {**on_host(tool, "idle"), **worker.result()}


def many_workers(_: str, bootkube: Path) -> Figures:
    build = ["cargo", "build", "--locked", "--features", "fake-hosts"]
    subprocess.run(build, check=True, cwd=HACK.parent)
    figures: Figures = {}
    for count in table.COUNTS:
        with fresh_host(bootkube):
            lab("put", HOST, HACK.parent / "target/debug/bootkube", "/fake-hosts")
            figures |= on_host(str(count), "scale")
    return figures


def three_in_the_dark(tool: str, bootkube: Path) -> Figures:
    first, *others = hosts = [HOST, "3", "4"]
    on_host(tool, "invite")
    assets = lab("exec", first, "tar", "c", "assets")
    for host in others:
        create(host, bootkube)
        write(host, "/assets.tar", assets)
        lab("exec", host, "tar", "xf", "assets.tar")
        on_host(tool, "join", host)

    def come_back(host: str) -> Figures:
        lab("boot", host)
        return on_host(tool, "blackout", host)

    for host in hosts:
        on_host(tool, "blackout", host)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: lab("halt", host), hosts))
        began = time.time()
        moments = list(pool.map(come_back, hosts))
    return {name: max(it[name] for it in moments) - began for name in moments[0]}


def recovery(tool: str, bootkube: Path) -> Figures:
    started = on_host(tool, "start")
    backup = lab("exec", HOST, "sh", "-ec", "bootkube backup --output /backup.tar.gz >&2; cat /backup.tar.gz")
    lab("destroy", HOST)
    create(WORKER, bootkube)
    write(WORKER, "/backup.tar.gz", backup)
    return {"founding_s": started["done_s"], **on_host(tool, "recover", WORKER)}


def moving_address(tool: str, bootkube: Path) -> Figures:
    first, *others = hosts = [HOST, "3", "4"]
    client = "5"
    for host in [*others, client]:
        create(host, bootkube)
    if tool == "keepalived":
        for host in hosts:
            lab("install", host, "keepalived")
            on_host(tool, "keepalived", host)
    else:
        render = f"bootkube render --virtual-address {VIRTUAL} {LAB_FLAGS}"
        assets = lab("exec", first, "sh", "-ec", f"{render} >&2; bootkube start >&2; tar c assets")
        for host in others:
            write(host, "/assets.tar", assets)
            lab("exec", host, "sh", "-ec", "tar xf assets.tar; bootkube join --control-plane")
    on_host(tool, "address-wait", client)
    time.sleep(10)
    [holder] = [it for it in hosts if VIRTUAL.encode() in lab("exec", it, "ip", "address")]
    with ThreadPoolExecutor() as pool:
        watched = pool.submit(on_host, tool, "address-watch", client)
        time.sleep(3)
        lab("halt", holder)
        return watched.result()


def benchmark(tool: str, name: str, bootkube: Path) -> Figures:
    if name == "power-cut":
        on_host(tool, "boot")
        lab("halt", HOST)
        lab("boot", HOST)
    elif name == "backup":
        on_host("bootkube", "boot")
    elif name == "door":
        lab("install", HOST, *door.PACKAGES)
    elif name == "airgap":
        lab("install", HOST, *airgap.PACKAGES)
    on_many = {
        "idle": idle_cluster,
        "five-hosts": five_hosts.measure,
        "blackout": three_in_the_dark,
        "recover": recovery,
        "address": moving_address,
        "scale": many_workers,
    }
    figures = on_many[name](tool, bootkube) if name in on_many else on_host(tool, name)
    for figure, value in figures.items():
        print(f"  {figure}: {value:.4g}", file=sys.stderr)
    return figures
