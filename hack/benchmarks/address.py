"""The virtual address beside keepalived's: for how long a client cannot connect when it moves."""

import socket
import time

from . import Figures
from .api import PORT
from .system import run, until, write

VIRTUAL = "198.18.0.100"
SECONDS = 12

# All else is keepalived's default.
KEEPALIVED = f"""\
vrrp_instance api {{
    interface eth0
    virtual_router_id 51
    virtual_ipaddress {{
        {VIRTUAL}
    }}
}}
"""


def keepalived(_: str) -> Figures:
    write("/etc/keepalived/keepalived.conf", KEEPALIVED)
    run(f"systemd-run python3 -m http.server --directory /benchmarks {PORT}")
    run("systemctl start keepalived")
    return {}


def wait(_: str) -> Figures:
    until("a host holds the address", connects)
    return {}


def watch(_: str) -> Figures:
    """The holder loses power meanwhile."""
    began, successes = time.monotonic(), []
    while time.monotonic() < began + SECONDS:
        if connects():
            successes.append(time.monotonic())
        time.sleep(0.02)
    times = [began, *successes, time.monotonic()]
    return {"move_s": max(later - earlier for earlier, later in zip(times, times[1:]))}


def connects() -> bool:
    with socket.socket() as client:
        client.settimeout(0.05)
        return client.connect_ex((VIRTUAL, PORT)) == 0
