"""Runs one step on a lab host, and prints its figures: `python3 -m benchmarks.host TOOL STEP`.

Every clock is read here, so that entering the host is never counted.
"""

import json
import os
import sys
from collections.abc import Callable

from . import Figures, address, airgap, backup, blackout, commands, door, idle, live, offline, scale
from .tools import Bootkube, Kubeadm, Tool

TOOLS: dict[str, Tool] = {"bootkube": Bootkube(), "kubeadm": Kubeadm()}
STEPS: dict[str, Callable[[Tool], Figures]] = {
    "render": offline.render,
    "dry-run": offline.dry_run,
    "start": live.start,
    "boot": live.boot,
    "prepare": live.prepare,
    "three-servers": live.three_servers,
    "idle": idle.control_plane,
    "idle-worker": idle.worker,
    "flag-change": live.flag_change,
    "refused-flag": live.refused_flag,
    "recover": live.recover,
    "power-cut": live.after_power_cut,
    "apply": live.apply,
    "diff": live.diff,
    "prune": live.prune,
    "commands": commands.measure,
    "invite": blackout.invite,
    "join": blackout.join,
    "blackout": blackout.watch,
}
# These have other peers than kubeadm, and take a tool's name. `scale` has none, and takes a count.
OTHERS: dict[str, Callable[[str], Figures]] = {
    "airgap": airgap.measure,
    "backup": backup.measure,
    "door": door.measure,
    "scale": scale.measure,
    "keepalived": address.keepalived,
    "address-wait": address.wait,
    "address-watch": address.watch,
}

if os.environ.get("container") != "oci" or __file__ != "/benchmarks/host.py":
    sys.exit("this wipes /etc/kubernetes, so it is for lab hosts only: run hack/bench")
tool, step = sys.argv[1:]
print(json.dumps(OTHERS[step](tool) if step in OTHERS else STEPS[step](TOOLS[tool])))
