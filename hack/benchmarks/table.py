"""The rows of each benchmark, and the table of their medians."""

import statistics
from typing import NamedTuple

from . import Figures, Runs
from .commands import COMMANDS, LAST, SIZES
from .scale import FLEET_COMMANDS


class Row(NamedTuple):
    figure: str
    title: str
    unit: str
    decimals: int = 1


COUNTS = [100, 1_000]
ROWS = {
    "render": [
        Row("ecdsa_ms", "render with ECDSA keys", "ms"),
        Row("ecdsa_mb", "… peak memory", "MB"),
        Row("rsa_ms", "render with RSA-2048 keys", "ms", 0),
        Row("rsa_mb", "… peak memory", "MB"),
    ],
    "start": [
        Row("api_s", "start, until the API is ready", "s"),
        Row("done_s", "start, until the handover or `kubeadm init` is done", "s"),
        Row("resolved_s", "start, until a pod resolves a Service", "s"),
    ],
    "five-hosts": [
        Row("five_s", "five blank hosts, until three API servers serve and a worker's pod resolves a Service", "s"),
        Row("five_done_s", "… until `apply` or the script ends", "s"),
    ],
    "power-cut": [Row("returned_s", "power on after a cut, until the API is ready", "s")],
    "blackout": [
        Row("all_apis_s", "three hosts after a power cut, until each one's API is ready", "s"),
        Row("all_healthy_s", "… until all are healthy", "s"),
    ],
    "flag-change": [
        Row("failed", "failed requests while an API server flag changes", "", 0),
        Row("sent", "… of requests sent", "", 0),
        Row("change_s", "… until the new server is alone", "s"),
        Row("outage_s", "… from the first failure to the last", "s"),
    ],
    "refused-flag": [Row("undo_s", "a flag that the API server refuses, from its exit until the undo begins", "s")],
    "recover": [Row("recover_s", "`recover` on another host", "s"), Row("founding_s", "… the `start` of that cluster", "s")],
    "apply": [Row("apply_s", "`start` applies 1,000 manifests, against `kubectl apply --server-side`", "s")],
    "diff": [
        Row("change_many_s", "`apply` 1,000 new manifests to a running cluster, against kubectl", "s"),
        Row("diff_s", "… `diff` ten changes, against `kubectl diff --server-side`", "s"),
    ],
    "prune": [
        Row("apply_all_s", "`apply` 10,000 new manifests", "s"),
        Row("diff_all_s", "… `diff` them", "s"),
        Row("prune_all_s", "… prune them", "s"),
        Row("all_mb", "… peak memory of the three", "MB", 0),
    ],
    "commands": [
        Row(f"{command} {size}", f"`{command}`, with {size:,} manifests", "s", 2)
        for command in COMMANDS
        for size in SIZES
    ]
    + [Row(command, f"`{command}`", "s") for command in LAST],
    "backup": [
        Row("backup_s", "back up a 1 GB etcd, against `etcdctl snapshot save` and `gzip -1`", "s"),
        Row("backup_mb", "… peak memory", "MB"),
    ],
    "airgap": [
        Row("airgap_s", "write an air-gap file of 2 GB, against `skopeo copy` of each image", "s"),
        Row("airgap_mb", "… peak memory", "MB"),
        Row("import_mb", "… peak memory of the `start` that imports it", "MB"),
    ],
    "door": [
        Row("gigabits", "one connection through the door, against HAProxy", "Gbit/s"),
        Row("connections", "… new connections", "a second", 0),
        Row("held", "… idle connections held", "", 0),
        Row("held_mb", "… memory with those", "MB"),
    ],
    "address": [Row("move_s", "the virtual address moves, against keepalived", "s")],
    "idle": [
        Row("idle_mb", "an idle control-plane host's agent: memory", "MB"),
        Row("idle_door_mb", "… what its door adds", "MB"),
        Row("idle_cpu", "… the share of a core of both", "%", 2),
        Row("idle_bytes", "… written to disk in 60 s", "bytes", 0),
        Row("worker_mb", "an idle worker's agent: memory", "MB"),
        Row("worker_door_mb", "… what its door adds", "MB"),
        Row("worker_cpu", "… the share of a core of both", "%", 2),
        Row("worker_bytes", "… written to disk in 60 s", "bytes", 0),
        Row("idle_writes", "writes of both to the API in 60 s, but for heartbeats", "", 0),
    ],
    "scale": [
        row
        for count in COUNTS
        for row in [
            Row(f"joins_s_{count}", f"{count:,} fake workers join", "s"),
            Row(f"rollout_s_{count}", "… take a revision", "s"),
            Row(f"status_s_{count}", "… `status`", "s", 2),
            *(Row(f"{command}_{count}", f"… `{command}`", "s", 2) for command in FLEET_COMMANDS),
            Row(f"agent_mb_{count}", "… the control-plane agent's peak memory", "MB"),
            Row(f"join_calls_{count}", "… its calls until all have joined", "", 0),
            Row(f"idle_calls_{count}", "… its calls in the next 30 s", "", 0),
        ]
    ],
    "dry-run": [
        Row("thousand_ms", "`start --dry-run` of 1,000 manifests", "ms", 0),
        Row("ten_thousand_ms", "`start --dry-run` of 10,000 manifests", "ms", 0),
        Row("growth", "… against 1,000", "times"),
        Row("ten_thousand_mb", "… peak memory", "MB"),
    ],
}


def markdown(runs: Runs) -> str:
    lines = ["| Work | bootkube | kubeadm, or the peer named | peer ÷ bootkube |", "|---|--:|--:|--:|"]
    peers = [run for tool in runs if tool != "bootkube" for run in runs[tool]]
    for row in (row for rows in ROWS.values() for row in rows):
        ours, theirs = median(runs["bootkube"], row.figure), median(peers, row.figure)
        if ours is not None:
            ratio = f"{theirs / ours:.2f}" if ours and theirs and row.unit else ""
            lines.append(f"| {row.title} | {cell(row, ours)} | {cell(row, theirs)} | {ratio} |")
    return "\n".join(lines)


def median(runs: list[Figures], figure: str) -> float | None:
    values = [run[figure] for run in runs if figure in run]
    return statistics.median(values) if values else None


def cell(row: Row, value: float | None) -> str:
    return "" if value is None else f"{value:,.{row.decimals}f} {row.unit}".rstrip()
