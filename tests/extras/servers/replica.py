"""Ships vLLM or SGLang, whichever is installed, and starts replicas of it on a stand-in machine."""

import os
import re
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
    "FLASHINFER_CUBINS_REPOSITORY": "offline:",  # vLLM would test whether NVIDIA's answers.
    "FLASHINFER_NO_DOWNLOAD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_ENGINE_BEGINS = re.compile("Initializing a V1 LLM engine|Init parallel begin")
"""What vLLM and SGLang log once the process that has the GPU has finished its imports."""
_BUILD_TOOLS = re.compile(
    r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang.*|as|ld|ninja|nvcc|ptxas|c[89]9)(-[\d.]+)?"
)


class Deployment(Project):
    def __init__(self, folder, kind="dense", device="h100", ranks=1):
        super().__init__(Path(folder, "app"))
        self.model = models.write(Path(folder, "model"), kind)
        self.kind, self.device, self.ranks = kind, device, ranks

    def command(self, port):
        shared = "--served-model-name", "model", "--host", "127.0.0.1", "--port", str(port)
        if self.device == "b200":  # The usual attention there needs files from NVIDIA's server.
            shared += "--attention-backend", {"vllm": "TRITON_ATTN", "sglang": "triton"}[SERVER]
        if SERVER == "vllm":
            # Its usual kernels for experts need files from NVIDIA's server.
            experts = "--moe-backend", "triton"
            return ["vllm", "serve", str(self.model), *shared, *experts, "-tp", str(self.ranks)]
        start = sys.executable, "-m", "sglang.launch_server", "--model-path", str(self.model)
        if self.kind == "hybrid":
            shared += "--max-mamba-cache-size", "1024"
        return [*start, *shared, "--tp", str(self.ranks)]

    def init(self):
        command = *self.command(_free_port()), "--load-format", "dummy"
        self.run("init", "--device", self.device, "--", *command)

    @contextmanager
    def replica(self, *, served=True, home=None, **variables):
        """A running server's URL. Unless a `home` is given, it has an empty one."""
        home = Path(home or tempfile.mkdtemp(dir=self.folder, prefix="home-"))
        own = machine.environment(
            self / "machines", device=self.device, gpus=self.ranks, computing=True, logged=False
        )
        own |= OFFLINE | {"HOME": str(home), "KBUNDLE_CACHE": os.environ.get("KBUNDLE_CACHE", "")}
        own |= {name: str(home / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        if served:
            cc = Path(shutil.which("cc"))
            own |= {"PATH": self._bare_path(own["PATH"]), "KBUNDLE_NVCC": ""}
            own |= {"KBUNDLE_DRY_CC": f"{cc} -B{cc.parent}"}  # For the machine itself.
            own = {
                name: value for name, value in own.items() if name not in ("CUDA_HOME", "CC", "CXX")
            }
        else:
            own |= machine.stock_toolkit(own)
        self.variables, self.engine_began = own, None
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
            if not self.engine_began and _ENGINE_BEGINS.search(self.log):
                self.engine_began = time.monotonic()
            with suppress(OSError):
                return traffic.call(url, "/health")
            time.sleep(0.1)
        raise OSError("The replica never became ready.")

    def _bare_path(self, path):
        """Every program on the path but the build tools."""
        folder = Path(tempfile.mkdtemp(dir=self.folder, prefix="bin-"))
        files = (file for place in path.split(os.pathsep) for file in Path(place).glob("*"))
        for name, file in {file.name: file for file in reversed([*files])}.items():
            if not (_BUILD_TOOLS.fullmatch(name) or name.startswith("python")):
                (folder / name).symlink_to(file)
        return str(folder)


def _free_port():
    """Low enough for the ports that SGLang derives from it."""
    with socket.socket() as probe:
        for port in range(20_000 + os.getpid() % 10_000, 32_000):
            with suppress(OSError):
                probe.bind(("127.0.0.1", port))
                return port
    raise OSError("No port is free.")
