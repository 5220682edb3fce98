"""What a host's agent costs while nothing happens."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import Figures
from .backup import wait_for_the_first
from .system import megabytes, run
from .tools import Tool

# For this long after the handover the agent is alert, not idle.
SETTLING_SECONDS = 30
SECONDS = 60


def control_plane(_: Tool) -> Figures:
    wait_for_the_first()
    time.sleep(SETTLING_SECONDS)
    if not (before := api_writes()):
        sys.exit("the audit log shows no write of an agent's, so it cannot count them")
    figures = measure("idle")
    return {**figures, "idle_writes": api_writes() - before}


def worker(_: Tool) -> Figures:
    time.sleep(SETTLING_SECONDS)
    return measure("worker")


def measure(prefix: str) -> Figures:
    units = ["bootkube-agent", "bootkube-door"]
    pids = [run(f"systemctl show --value --property MainPID {unit}").strip() for unit in units]
    processes = [Path("/proc", pid) for pid in pids]
    before = totals(processes)
    time.sleep(SECONDS)
    figures = {name: total - before[name] for name, total in totals(processes).items()}
    agent, door = (process / "status" for process in processes)
    # They run one program, whose pages count once.
    figures |= {"mb": megabytes(field(agent, "VmRSS")), "door_mb": megabytes(field(door, "RssAnon"))}
    return {f"{prefix}_{name}": value for name, value in figures.items()}


def totals(processes: list[Path]) -> Figures:
    ticks = sum(sum(map(int, (it / "stat").read_text().split()[13:15])) for it in processes)
    return {
        "cpu": 100 * ticks / os.sysconf("SC_CLK_TCK") / SECONDS,
        "bytes": sum(field(process / "io", "write_bytes") for process in processes),
    }


def api_writes() -> int:
    """Of both agents, but for their heartbeats."""
    logs = Path("/var/log/kubernetes").glob("audit.log*")
    events = (json.loads(line) for log in logs for line in log.read_text().splitlines())
    return sum(map(is_counted, events))


def is_counted(event: dict[str, Any]) -> bool:
    about = event.get("objectRef", {})
    is_by_agent = event["user"]["username"].startswith(("bootkube:agent", "bootkube:root"))
    return (
        (is_by_agent or about.get("apiGroup") == "bootkube.io")
        and event["verb"] not in ("get", "list", "watch")
        and (about.get("resource"), about.get("subresource")) != ("hosts", "status")
    )


def field(file: Path, name: str) -> int:
    fields = dict(line.split(":", 1) for line in file.read_text().splitlines())
    return int(fields[name].split()[0])
