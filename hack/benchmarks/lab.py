"""The lab's hosts, as this machine sees them."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from . import Figures

HACK = Path(__file__).resolve().parent.parent
HOST = "2"


def lab(*arguments: str | Path) -> bytes:
    environment = {**os.environ, "LAB_KUBERNETES": "1.34.3"}
    return subprocess.check_output(
        [HACK / "lab", *arguments], stdin=subprocess.DEVNULL, env=environment
    )


def create(host: str, bootkube: Path) -> None:
    lab("create", host)
    lab("put", host, bootkube, "/usr/local/bin/bootkube")
    lab("put", host, HACK / "benchmarks", "/benchmarks")


def write(host: str, path: str, content: bytes) -> None:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        lab("put", host, file.name, path)


def on_host(tool: str, step: str, host: str = HOST) -> Figures:
    figures: Figures = json.loads(lab("exec", host, "python3", "-m", "benchmarks.host", tool, step))
    return figures
