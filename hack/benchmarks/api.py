"""A client of the API that opens a new connection for each request, and never retries."""

import base64
import contextlib
import http.client
import json
import ssl
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from .system import run

ADDRESS, PORT = "198.18.0.2", 6443


class Client:
    def __init__(self, kubeconfig: str | None = None, server: tuple[str, int] = (ADDRESS, PORT)) -> None:
        """Without a kubeconfig it is anonymous."""
        self.server = server
        # It is made before the cluster's CA is, and talks only to the host that it runs on.
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE
        if kubeconfig:
            config = run(f"kubectl --kubeconfig {kubeconfig} config view --flatten -o json")
            user = json.loads(config)["users"][0]["user"]
            with tempfile.NamedTemporaryFile(buffering=0) as pair:
                for part in ("client-certificate-data", "client-key-data"):
                    pair.write(base64.b64decode(user[part]))
                self.tls.load_cert_chain(pair.name)

    def is_ready(self) -> bool:
        return self.succeeds("GET", "/readyz")

    def apply(self, path: str, manifest: object) -> bool:
        return self.succeeds("PATCH", f"{path}?fieldManager=bench&force=true", json.dumps(manifest))

    def succeeds(self, method: str, path: str, body: str | None = None) -> bool:
        connection = http.client.HTTPSConnection(*self.server, timeout=10, context=self.tls)
        try:
            connection.request(method, path, body, {"Content-Type": "application/apply-patch+yaml"})
            response = connection.getresponse()
            response.read()
            return response.status < 300
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    @contextlib.contextmanager
    def load(self) -> Iterator[list[Future[bool]]]:
        """Sends ten requests a second, however long each takes, and yields their outcomes."""
        outcomes: list[Future[bool]] = []
        over = threading.Event()

        def send() -> None:
            with ThreadPoolExecutor(120) as pool:
                while not over.wait(0.1):
                    outcomes.append(pool.submit(self.succeeds, "GET", "/api/v1/namespaces/default"))

        sender = threading.Thread(target=send)
        sender.start()
        try:
            yield outcomes
        finally:
            over.set()
            sender.join()
