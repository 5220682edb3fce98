"""Running programs, writing files and waiting."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    milliseconds: float
    megabytes: float


def run(command: str) -> str:
    """The output of a command, whose words are split at spaces."""
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"`{command}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def cost(commands: list[str]) -> Cost:
    """The time of all the commands, and the peak memory of the largest."""
    peak, peaks = Path("/run/peak"), []
    began = time.monotonic()
    for command in commands:
        # The peak of a child of ours would start at the size of Python.
        run(f"busybox time -f %M -o {peak} {command}")
        peaks.append(int(peak.read_text()))
    return Cost((time.monotonic() - began) * 1000, megabytes(max(peaks)))


def megabytes(kibibytes: int) -> float:
    return kibibytes * 1024 / 1e6


def write(path: str, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def edit(path: str, old: str, new: str) -> None:
    """Renames the new text into place, as a kubelet may be watching."""
    text = Path(path).read_text()
    if old not in text:
        sys.exit(f"{path} has no {old!r}")
    write("/edited", text.replace(old, new, 1))
    Path("/edited").replace(path)


def until(what: str, holds: Callable[[], bool], every: float = 0.05) -> None:
    deadline = time.monotonic() + 180
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting until {what}")
        time.sleep(every)
