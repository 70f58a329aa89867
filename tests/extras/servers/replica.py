"""Ships vLLM or SGLang, whichever is installed, and starts replicas of it on a stand-in machine."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from tests.extras.cuda_build import machine
from tests.extras.servers import models, traffic
from tests.project import Project

SERVER = next(filter(find_spec, ("vllm", "sglang")), None)
SERVE = (
    sys.executable,
    "-m",
    "kbundle",
    "run",
    "app.kbundle",
    "--host-code",
    "--on-miss",
    "error",
    "--",
)
OFFLINE = {
    "FLASHINFER_NO_DOWNLOAD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_UTILITIES = "sh", "which", "ldconfig", "lscpu", "uname", "file", "cat", "env"
"""All that a replica has on its path, beside Python, the server and the machine's nvidia-smi."""


class Deployment(Project):
    def __init__(self, folder, kind="dense", device="h100", ranks=1):
        super().__init__(Path(folder, "app"))
        self.model, self.device, self.ranks = (
            models.write(Path(folder, "model"), kind),
            device,
            ranks,
        )

    def command(self, port):
        shared = "--served-model-name", "model", "--host", "127.0.0.1", "--port", str(port)
        if SERVER == "vllm":
            return ["vllm", "serve", str(self.model), *shared, "-tp", str(self.ranks)]
        start = "python", "-m", "sglang.launch_server", "--model-path", str(self.model)
        return [*start, *shared, "--tp", str(self.ranks)]

    def init(self):
        command = *self.command(_free_port()), "--load-format", "dummy"
        self.run("init", "--device", self.device, "--", *command)

    @contextmanager
    def replica(self, *, served=True, home=None, **variables):
        """A running server's URL. Unless a `home` is given, it has an empty one."""
        home = Path(home or tempfile.mkdtemp(dir=self.folder, prefix="home-"))
        own = machine.environment(self / "machines", device=self.device, gpus=self.ranks)
        own |= OFFLINE | {"HOME": str(home), "KBUNDLE_CACHE": os.environ.get("KBUNDLE_CACHE", "")}
        own |= {name: str(home / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        if served:
            own |= {"PATH": self._bare_path(own["PATH"]), "KBUNDLE_NVCC": ""}
            own = {
                name: value for name, value in own.items() if name not in ("CUDA_HOME", "CC", "CXX")
            }
        command, self.home = self.command(port := _free_port()), home
        with (self / "replica.log").open("w") as log:
            server = subprocess.Popen(
                [*SERVE * served, *command],
                cwd=self.folder,
                env=own | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self._wait(server, url := f"http://127.0.0.1:{port}")
            yield url
        except OSError as error:
            raise AssertionError(f"{error}\n{self.log[-20_000:]}") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    @property
    def log(self):
        return (self / "replica.log").read_text(errors="replace")

    def _wait(self, server, url):
        deadline = time.monotonic() + 1800
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return traffic.call(url, "/health")
            time.sleep(0.1)
        raise OSError("The replica never became ready.")

    def _bare_path(self, path):
        (folder := Path(tempfile.mkdtemp(dir=self.folder, prefix="bin-")))
        for name in (*_UTILITIES, "nvidia-smi", "vllm"):
            if found := shutil.which(name, path=path):
                (folder / name).symlink_to(found)
        (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        (folder / "python").chmod(0o755)
        return str(folder)


def _free_port():
    """Low enough for the ports that SGLang derives from it."""
    with socket.socket() as probe:
        for port in range(20_000 + os.getpid() % 10_000, 32_000):
            with suppress(OSError):
                probe.bind(("127.0.0.1", port))
                return port
    raise OSError("No port is free.")
