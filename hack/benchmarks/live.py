"""The benchmarks of a cluster."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import Figures
from .api import PORT, Client
from .manifests import RESOLVED, RESOLVER_PATH, resolver, write_config_maps
from .system import cost, edit, run, until
from .tools import Tool


def start(tool: Tool) -> Figures:
    def start_tool() -> float:
        run(tool.start)
        return time.time()

    def is_ready() -> bool:
        # A tool that has failed ends the wait with its own words.
        return bool(done.done() and done.result()) or anonymous.is_ready()

    tool.prepare()
    anonymous = Client()
    with ThreadPoolExecutor() as pool:
        began, done = time.time(), pool.submit(start_tool)
        until("the API is ready", is_ready)
        ready, admin = time.time(), Client(tool.admin)
        tool.adapt_to_lab(admin)
        # It is refused until the namespace has its service account.
        pod = resolver(tolerations=["node-role.kubernetes.io/control-plane"])
        until("the pod is admitted", lambda: admin.apply(RESOLVER_PATH, pod), every=0.2)
        finished = done.result()
    until("the pod resolves a Service", Path(RESOLVED).exists)
    return {
        "api_s": ready - began,
        "done_s": finished - began,
        "resolved_s": Path(RESOLVED).stat().st_mtime - began,
    }


def boot(tool: Tool) -> Figures:
    """Starts a cluster, unless an earlier benchmark did."""
    return {} if Path(tool.admin).exists() else start(tool)


def three_servers(tool: Tool) -> Figures:
    """Gives workers the pod that resolves a Service, and then the moment at which three servers are ready."""
    first, *others = (Client(server=(f"198.18.0.{host}", PORT)) for host in [2, 3, 4])
    until("the API is ready", first.is_ready, every=0.25)
    admin = Client(tool.admin)
    tool.adapt_to_lab(admin)
    until("the pod is admitted", lambda: admin.apply(RESOLVER_PATH, resolver(tolerations=[])), every=0.2)
    for server in others:
        until("another API server is ready", server.is_ready, every=0.25)
    return {"at": time.time()}


def prepare(tool: Tool) -> Figures:
    tool.prepare()
    return {}


def after_power_cut(_: Tool) -> Figures:
    """Counts from the start of the host's init."""
    until("the API is back", Client().is_ready)
    ticks = int(Path("/proc/1/stat").read_text().split()[21])
    return {"returned_s": time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")}


def flag_change(tool: Tool) -> Figures:
    """Counts until the host has one API server, which has the flag and is ready."""
    boot(tool)
    flag, client = "--event-ttl=2h", Client(tool.scheduler)

    def is_live() -> bool:
        servers = subprocess.getoutput("pgrep --list-full --exact kube-apiserver").splitlines()
        return len(servers) == 1 and flag in servers[0] and client.is_ready()

    with client.load() as outcomes:
        began = time.monotonic()
        tool.add_api_server_flag(flag)
        until("the flag is live", is_live, every=0.5)
        took = time.monotonic() - began
    failed = [number for number, outcome in enumerate(outcomes) if not outcome.result()]
    outage = (failed[-1] - failed[0] + 1) / 10 if failed else 0
    return {"failed": len(failed), "sent": len(outcomes), "change_s": took, "outage_s": outage}


def refused_flag(tool: Tool) -> Figures:
    """Counts from the last words of the API server that refuses it."""
    boot(tool)
    manifest, program = "/assets/manifests/kube-apiserver.yaml", "        - kube-apiserver\n"
    before = Path(manifest).read_text()
    edit(manifest, program, f"{program}        - --event-ttl=never\n")
    figures: Figures = {}
    command = "bootkube apply --yes --force".split()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as applying:
        for line in applying.stderr or []:
            if "undoing" in line and not figures:
                first_runs = Path("/var/log/pods").glob("kube-system_kube-apiserver-*/*/0.log")
                figures["undo_s"] = time.time() - max(log.stat().st_mtime for log in first_runs)
    Path(manifest).write_text(before)
    return figures or sys.exit("the flag was not undone")


def recover(_: Tool) -> Figures:
    return {"recover_s": cost(["bootkube recover --from /backup.tar.gz"]).milliseconds / 1000}


def apply(tool: Tool) -> Figures:
    if not tool.applies_while_starting:
        boot(tool)
    return {"apply_s": tool.seconds_to_apply(1_000)}


def diff(tool: Tool) -> Figures:
    """Of 1,000 manifests, ten have changed."""
    boot(tool)
    folder = "/assets/manifests/extra"
    write_config_maps(folder, 1_000)
    apply_them, diff_them = tool.apply_and_diff(folder)
    applied = cost([apply_them])
    for number in range(10):
        edit(f"{folder}/{number}.yaml", "setting-00: value", "setting-00: changed")
    began = time.monotonic()
    shown = subprocess.run(diff_them.split(), stdout=subprocess.PIPE, text=True, check=False)
    took = time.monotonic() - began
    if shown.returncode != 1 or shown.stdout.count("setting-00: changed") != 10:
        sys.exit(f"`{diff_them}` did not show the ten changes:\n{shown.stdout}")
    return {"diff_s": took, "change_many_s": applied.milliseconds / 1000}


def prune(tool: Tool) -> Figures:
    """Applies 10,000 manifests, compares them, and prunes them again."""
    boot(tool)
    folder = "/assets/manifests/extra"
    write_config_maps(folder, 10_000)
    applied, compared = cost(["bootkube apply --yes"]), cost(["bootkube diff"])
    shutil.rmtree(folder)
    pruned = cost(["bootkube apply --yes --prune"])
    return {
        "apply_all_s": applied.milliseconds / 1000,
        "diff_all_s": compared.milliseconds / 1000,
        "prune_all_s": pruned.milliseconds / 1000,
        "all_mb": max(it.megabytes for it in [applied, compared, pruned]),
    }
