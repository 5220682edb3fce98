"""The benchmarks that need no cluster."""

import statistics

from . import Figures, manifests
from .system import Cost, cost, run
from .tools import Tool

SAMPLES = 3
# It takes so little time that a few runs would be noise.
ECDSA_SAMPLES = 21


def render(tool: Tool) -> Figures:
    def sample(algorithm: str) -> Cost:
        spent = cost(tool.render_commands(algorithm))
        run("rm -rf /assets /etc/kubernetes")
        return spent

    figures = {}
    for name, algorithm, count in [("ecdsa", "ecdsa-p256", ECDSA_SAMPLES), ("rsa", "rsa-2048", SAMPLES)]:
        samples = [sample(algorithm) for _ in range(count)]
        figures[f"{name}_ms"], figures[f"{name}_mb"] = median(samples)
    return figures


def dry_run(tool: Tool) -> Figures:
    def read(count: int) -> Cost:
        manifests.write_config_maps("/assets/manifests/extra", count)
        return median([cost([f"{tool.start} --dry-run"]) for _ in range(SAMPLES)])

    tool.prepare()
    few, many = read(1_000), read(10_000)
    run("rm -r /assets")
    return {
        "thousand_ms": few.milliseconds,
        "ten_thousand_ms": many.milliseconds,
        "growth": many.milliseconds / few.milliseconds,
        "ten_thousand_mb": many.megabytes,
    }


def median(samples: list[Cost]) -> Cost:
    return Cost(*(statistics.median(column) for column in zip(*samples)))
