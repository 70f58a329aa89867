import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kbundle.compiler.recipes import read_recipe
from tests.project import RECIPES

SGLANG = "python -m sglang.launch_server"


def init(project, command, folder="."):
    notes = project.json("init", folder, "--device", "h100", "--", *command.split())["notes"]
    return read_recipe(project / folder).workloads["serve"], "\n".join(notes)


@pytest.mark.parametrize(
    ("name", "start"), [("vllm", "vllm serve"), ("sglang", f"{SGLANG} --model-path")]
)
def test_the_examples_are_what_init_writes(project, name, start):
    _, notes = init(project, f"{start} Qwen/Qwen3-0.6B --load-format dummy", name)
    assert "--host-code" in notes
    assert "dummy" not in notes
    for file in ("kbundle.toml", "traffic.py"):
        assert (project / name / file).read_text() == (RECIPES / name / file).read_text()


@pytest.mark.parametrize(
    ("command", "gpus", "port"),
    [
        ("/env/bin/vllm serve m -tp 2 --pipeline_parallel_size=2 --port=81 --host 0.0.0.0", 4, 81),
        ("uv run vllm serve m -dp 3 --host=0.0.0.0", 3, 8000),
        ("sglang serve --tp 2 --dp-size 2 --port 1 --port 82", 4, 82),
        (f"{SGLANG} --tp-size 4 --dp 4 --enable-dp-attention", 4, 30000),
    ],
)
def test_ranks_and_port_come_from_the_command_and_the_host_is_loopback(
    project, command, gpus, port
):
    workload, notes = init(project, command)
    assert (workload.gpus, workload.ready) == (gpus, f"http://127.0.0.1:{port}/health")
    assert " ".join(workload.run).count("--host") == " ".join(workload.run).count("127.0.0.1") == 1
    assert "Without --load-format dummy" in notes


def test_a_recipe_that_will_need_editing_gets_a_warning(project):
    command = "vllm", "serve", "m", "-tp", "4", "--runner", "pooling"
    notes = "".join(project.json("init", "--device", "h100", "--gpus", 2, "--", *command)["notes"])
    assert "seems to need 4 GPUs, and --gpus gives it 2" in notes
    assert "asks for completions" in notes


BAD_FLAGS = "--port", "--port 70000", "-tp two", "-tp 64 -pp 64", "--uds s", "--ssl-certfile=c"


@pytest.mark.parametrize(
    "command", ["A=1 vllm serve m", *(f"vllm serve m {flags}" for flags in BAD_FLAGS)]
)
def test_a_bad_command_writes_nothing(project, command):
    words = "init", "--device", "h100", "--", *command.split()
    assert "The command " in project.fails(*words, status=2)
    assert not any(project.folder.iterdir())


def traffic(fails):
    """Runs traffic.py against a server that answers 500 to the requests that have one field."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "tiny", "max_model_len": 512}]}')

        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if fails in body else 200)
            self.end_headers()

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, RECIPES / "vllm/traffic.py", url]
        ended = subprocess.run(command, capture_output=True, text=True)
        server.shutdown()
    return ended, bodies


def test_traffic_fits_the_models_limit_and_outlasts_a_grammars_objection():
    ended, bodies = traffic(fails="response_format")
    assert (ended.returncode, ended.stdout.count("got HTTP 500")) == (0, 2)
    assert {body["model"] for body in bodies} == {"tiny"}
    assert 480 < max(len(body["prompt"]) + body["max_tokens"] for body in bodies) < 512


def test_any_other_http_error_fails_the_traffic():
    ended, _ = traffic(fails="min_p")
    assert ended.returncode == 1
    assert "'min_p': 0.05} got HTTP 500" in ended.stderr
