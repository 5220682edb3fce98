"""Three control-plane hosts after all have lost power."""

import time

from . import Figures
from .api import PORT, Client
from .live import boot
from .system import until
from .tools import Tool

CONTROLLERS = [10257, 10259]


def invite(tool: Tool) -> Figures:
    boot(tool)
    tool.invite()
    return {}


def join(tool: Tool) -> Figures:
    tool.join()
    return {}


def watch(tool: Tool) -> Figures:
    """Gives moments, not spans: the hosts share a clock."""
    api, *controllers = (Client(server=("127.0.0.1", port)) for port in [PORT, *CONTROLLERS])
    until("the API is back", api.is_ready, every=0.25)
    ready = time.time()
    for controller in controllers:
        until("a controller is back", lambda: controller.succeeds("GET", "/healthz"), every=0.25)
    until("all is healthy", tool.is_settled, every=1)
    return {"all_apis_s": ready, "all_healthy_s": time.time()}
