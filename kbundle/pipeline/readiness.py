"""Polls a server's `ready` address. It uses no proxy and follows no redirect."""

import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from kbundle.model.errors import WorkloadError

_INTERVAL = 0.25
_PATIENCE = 120
"""Seconds for one answer. A health check may generate a token, and compile kernels for that."""


def require_free_port(workload: str, url: str) -> None:
    """Raise if the port is taken: traffic must never reach a server that this run did not start."""
    address = urlsplit(url)
    try:
        socket.create_connection((address.hostname, address.port or 80), timeout=2).close()
    except OSError:
        return
    raise WorkloadError(
        f"Workload {workload} was not started, because something already listens at "
        f"{address.netloc} and would get its traffic.",
        "Stop that, or choose another port in both `run` and `ready`.",
    )


class Probe:
    """Polls a URL on a thread of its own, since the server's output must be read meanwhile."""

    def __init__(self, url: str) -> None:
        self.url, self.status, self.since = url, 0, time.monotonic()
        """The latest HTTP status, or 0 for none, and when it first came."""
        self._answer, self._closed = "has not answered", threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def describe(self) -> str:
        return f" It is not ready: {self.url} {self._answer}."

    def close(self) -> None:
        self._closed.set()

    def _poll(self) -> None:
        while self.status != 200 and not self._closed.wait(_INTERVAL):
            status, self._answer = self._ask()
            if status != self.status:
                self.since, self.status = time.monotonic(), status

    def _ask(self) -> tuple[int, str]:
        address = urlsplit(self.url)
        try:
            with closing(HTTPConnection(address.netloc, timeout=_PATIENCE)) as connection:
                connection.request("GET", address._replace(scheme="", netloc="").geturl() or "/")
                with connection.getresponse() as response:
                    return response.status, f"answers {response.status} {response.reason}"
        except (OSError, HTTPException) as error:
            return 0, f"does not answer ({getattr(error, 'strerror', None) or repr(error)})"
