"""A worker's door beside HAProxy in TCP mode. Each leads from loopback to the same two servers."""

import contextlib
import json
import re
import resource
import socket
import sys
from pathlib import Path

from . import Figures
from .idle import field
from .system import megabytes, run, until, write

PACKAGES = ["haproxy", "iperf3", "wrk"]
FRONT, SERVERS = "127.0.0.1", ["127.0.0.5", "127.0.0.6"]
HTTP, BULK = 8080, 5201
SECONDS = 5
# A proxy needs two files for each connection, and a lab host cannot raise the machine's limit.
FILES = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 20_200)
IDLE = FILES // 2 - 100

LIMITS = f"""\
global
    maxconn {IDLE + 50}
defaults
    timeout connect 2s
    timeout client 1h
    timeout server 1h
"""


def measure(tool: str) -> Figures:
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))
    binds = "".join(f"    bind {server}:{HTTP}\n" for server in SERVERS)
    haproxy("servers", f"frontend http\n    mode http\n{binds}    http-request return status 200\n")
    serve("sink", f"iperf3 --server --bind {SERVERS[0]} --port {BULK}")
    routes = {HTTP: SERVERS, BULK: SERVERS[:1]}
    if tool == "haproxy":
        haproxy("proxy", "".join(listen(port, servers) for port, servers in routes.items()))
    else:
        door(routes)
    until("all listen", lambda: len(run(f"ss -Htln src {SERVERS[0]}").splitlines()) == 2)
    return {"held": IDLE, "held_mb": idle(), "gigabits": gigabits(), "connections": connections()}


def serve(unit: str, command: str) -> None:
    run(f"systemd-run --unit {unit} --property LimitNOFILE={FILES} {command}")


def haproxy(unit: str, config: str) -> None:
    write(f"/{unit}.cfg", LIMITS + config)
    serve(unit, f"--property Type=forking haproxy -D -f /{unit}.cfg")


def listen(port: int, servers: list[str]) -> str:
    lines = "".join(f"    server {server} {server}:{port}\n" for server in servers)
    return f"listen {port}\n    mode tcp\n    bind {FRONT}:{port}\n{lines}"


def door(routes: dict[int, list[str]]) -> None:
    """Gives the orders that a worker's agent would."""
    Path("/run/bootkube").mkdir(exist_ok=True)
    Path("/opt/bin").mkdir(exist_ok=True)
    run("cp /usr/local/bin/bootkube /opt/bin")
    serve("proxy", "--property Type=notify /opt/bin/bootkube door")
    for port, servers in routes.items():
        pool = {f"{server}:{port}": "Good" for server in servers}
        order = {"server": f"{FRONT}:{port}", "addresses": [FRONT], "pool": pool}
        with socket.socket(socket.AF_UNIX) as orders:
            orders.connect("/run/bootkube/door.sock")
            orders.sendall(f"{json.dumps(order)}\n".encode())
            if failure := json.loads(orders.recv(4096)):
                sys.exit(f"the door refused its order: {failure}")


def idle() -> float:
    """Each connection has carried one request."""
    with contextlib.ExitStack() as connections:
        for _ in range(IDLE):
            connection = connections.enter_context(socket.create_connection((FRONT, HTTP), 5))
            connection.sendall(b"GET / HTTP/1.1\r\nHost: bench\r\n\r\n")
            if not connection.recv(4096).startswith(b"HTTP/1.1 200"):
                sys.exit("a connection was not served")
        pid = run("systemctl show --value --property MainPID proxy").strip()
        memory = field(Path("/proc", pid, "status"), "VmRSS")
    return megabytes(memory)


def gigabits() -> float:
    report = json.loads(run(f"iperf3 --client {FRONT} --port {BULK} --time {SECONDS} --json"))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 1e9


def connections() -> float:
    write("/close.lua", 'wrk.headers["Connection"] = "close"')
    report = run(f"wrk -t 1 -c 32 -d {SECONDS} -s /close.lua http://{FRONT}:{HTTP}")
    rate = re.search(r"Requests/sec: +(\S+)", report)
    if not rate or "errors" in report:
        sys.exit(f"some connections failed:\n{report}")
    return float(rate[1])
