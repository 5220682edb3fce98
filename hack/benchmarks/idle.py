"""What the agent costs while nothing happens."""

import json
import os
import sys
import time
from pathlib import Path

from . import Figures, live
from .system import megabytes, run
from .tools import Tool

# For this long after the handover the agent is alert, not idle.
SETTLING_SECONDS = 30
SECONDS = 30


def agent(tool: Tool) -> Figures:
    live.boot(tool)
    time.sleep(SETTLING_SECONDS)
    process = Path("/proc", run("systemctl show --value --property MainPID bootkube-agent").strip())
    before = totals(process)
    if not before["idle_writes"]:
        sys.exit("the audit log shows no write of the agent's, so it cannot count them")
    time.sleep(SECONDS)
    figures = {name: total - before[name] for name, total in totals(process).items()}
    return {**figures, "idle_mb": megabytes(field(process / "status", "VmRSS"))}


def totals(process: Path) -> Figures:
    user, system = map(int, (process / "stat").read_text().split()[13:15])
    return {
        "idle_cpu": 100 * (user + system) / os.sysconf("SC_CLK_TCK") / SECONDS,
        "idle_bytes": field(process / "io", "write_bytes"),
        "idle_writes": api_writes(),
    }


def api_writes() -> int:
    logs = Path("/var/log/kubernetes").glob("audit.log*")
    events = (json.loads(line) for log in logs for line in log.read_text().splitlines())
    return sum(
        "bootkube:agents" in event["user"].get("groups", [])
        and event["verb"] not in ("get", "list", "watch")
        for event in events
    )


def field(file: Path, name: str) -> int:
    fields = dict(line.split(":", 1) for line in file.read_text().splitlines())
    return int(fields[name].split()[0])
