"""Asks programs for their flags. `--help` would not do, as it hides the deprecated ones."""

import re
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .table import Table

# At --v=1 a component logs every flag that it has. These make it exit straight afterwards.
EXITS = {
    "kube-apiserver": ["--service-cluster-ip-range=none"],
    "kube-controller-manager": ["--controllers=none"],
    "kube-scheduler": ["--secure-port=-1"],
    "kube-proxy": ["--write-config-to=/dev/null"],
    "kubelet": ["--event-burst=-1"],
}
# A program that did not exit would have no network, and no right to change this machine.
CONFINED = ["unshare", "--net", "--setuid=65534", "--setgid=65534"]
FLAG_NAME = re.compile(rb"[a-z][a-z0-9]*([-.][a-z0-9]+)*")


def add_programs(table: Table, folder: Path, is_patched: bool) -> None:
    programs = [folder / name for name in [*EXITS, "etcd"] if (folder / name).exists()]
    if not programs:
        raise SystemExit(f"{folder} holds no component of Kubernetes, and no etcd")
    for program in programs:
        version = re.search(r"(\d+)\.(\d+)\.\d+", output(program, "--version"))
        if not version:
            raise SystemExit(f"{program} does not say its version")
        names = of_etcd(program) if program.name == "etcd" else of_component(program)
        release = (int(version[1]), int(version[2]))
        table.add(program.name, (f"--{name}" for name in names | {"help"}), release, is_patched)


def output(program: Path, *words: str) -> str:
    command = [*CONFINED, str(program.resolve()), *words]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, env={"PATH": "/usr/bin"})
    return ended.stdout + ended.stderr


def of_component(program: Path) -> set[str]:
    log = output(program, "--v=1", *EXITS[program.name])
    names = set(re.findall(r"\] FLAG: --([^=]+)=", log))
    if not names:
        raise SystemExit(f"{program} logged no flags:\n{log}")
    return {name.replace("_", "-") for name in names}


def of_etcd(program: Path) -> set[str]:
    """etcd lists its flags nowhere, so it is asked about each word in it that could be one."""

    def is_flag(name: str) -> bool:
        # The second flag keeps etcd from starting.
        return f"not defined: -{name}\n" not in output(program, f"--{name}=", "--no-such-flag")

    words = {text.decode() for text in go_strings(program.read_bytes()) if FLAG_NAME.fullmatch(text)}
    words |= set(re.findall(r"^ +--([\w.-]+)", output(program, "--help"), re.M))
    return set(filter(is_flag, words))


def go_strings(elf: bytes) -> Iterator[bytes]:
    """A Go string has no end mark. Its length stands beside its address, in code or in data."""
    (headers,), (count,) = struct.unpack_from("<Q", elf, 32), struct.unpack_from("<H", elf, 56)
    segments = [struct.unpack_from("<IIQQQQ", elf, headers + 56 * index) for index in range(count)]
    loaded = [(address, elf[at : at + size]) for kind, _, at, address, _, size in segments if kind == 1]

    def read(address: int, length: int) -> bytes:
        return b"".join(data[address - start : address - start + length] for start, data in loaded if address >= start)

    for start, data in loaded:
        # lea REGISTER, [rip + OFFSET]; mov REGISTER, LENGTH
        for load in re.finditer(rb"[\x48\x4c]\x8d.(....)\x41?[\xb8-\xbf]([\x01-\x50])\0{3}", data, re.S):
            (offset,) = struct.unpack("<i", load[1])
            yield read(start + load.end(1) + offset, load[2][0])
        for pair in re.finditer(rb"(?=(....\0{4})([\x01-\x50])\0{7})", data, re.S):
            yield read(int.from_bytes(pair[1], "little"), pair[2][0])
