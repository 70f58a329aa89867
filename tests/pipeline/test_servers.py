"""Servers as workloads, with a small HTTP server on the loopback."""

import os
import signal
import socket

import pytest

from kbundle.model.encoding import digest
from kbundle.model.recipe import Workload
from kbundle.pipeline import driving, following, stalls
from tests import sample

SERVER = """
import os, signal, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(answer(self.path[1:]))
        self.end_headers()
def answer(path):
    if path.isdigit():
        scale("float32", int(path))
    return 200
{change}
HTTPServer(("127.0.0.1", {port}), Handler).serve_forever()
"""
DRIVE = """
import os, sys, urllib.request
def get(path):
    urllib.request.urlopen(f"{os.environ['KBUNDLE_URL']}/{path}")
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def server(project, listener, monkeypatch):
    """Writes a project whose server has one change, and gives the project."""
    port = listener.getsockname()[1]
    monkeypatch.setattr(driving, "GRACE", 1)

    def server(change="", drive="get(1000)", keys="", frees_port=True):
        if frees_port:
            listener.close()
        sample.write(project, SERVER.format(change=change, port=port))
        keys += f'\nready = "http://127.0.0.1:{port}/health"\n'
        keys += 'drive = ["python", "drive.py"]\n' if drive else ""
        project.edit("kbundle.toml", '"workload.py"]\n', f'"workload.py"]\n{keys}')
        project.write({"drive.py": DRIVE + drive}).run("build")
        return project

    return server


def test_a_server_ships_what_its_drive_asks_for_and_no_proxy_is_used(server, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        drive = "assert 'KBUNDLE_SESSION' not in os.environ; get(20000)"
        project = server(drive=drive)
        assert project.json("ship")["check"]["launches"] == 1
    assert sample.shipped(project) == {("scale", "float", 256, "sm_90")}
    project.edit("kbundle.toml", '"drive.py"', '"drive.py", "more"')
    assert "replay" in project.fails("prune")


def test_a_drive_waits_for_200_and_changes_no_file(server):
    change = """
statuses = [503, 503, 200]
def answer(path):
    return statuses.pop(0) if path == "health" else scale("int32", len(statuses) + 1) or 200
"""
    project = server(change, "get(1); assert os.system('echo 1 > kernels.cu') in (0, 512)")
    report = project.json("replay")
    assert "kernels.cu" in str([report["discarded"], report["notes"]])
    assert "__global__" in (project / "kernels.cu").read_text()
    assert '"bucket":[1]' in "".join((project / sample.TRACE).read_text().split())


def test_a_server_that_ignores_both_signals_is_killed_and_its_trace_is_kept(server):
    change = """
scale("int32", 8)
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda number, _: print("Ignoring", number))
"""
    said = (project := server(change, drive="")).run("replay").stderr
    assert said.index("Ignoring 15") < said.index("did not stop when asked")
    assert (project / sample.TRACE).exists()


def test_a_port_that_is_taken_gets_no_request(server, listener):
    assert "something already listens at 127.0.0.1:" in server(frees_port=False).fails("replay")
    with listener.accept()[0] as connection:
        assert connection.recv(1) == b""


def test_a_server_that_dies_as_it_starts_is_explained_by_the_process_that_failed_first(server):
    change = """
for who, error in ("(Engine pid=2) ERROR 01-02 03:04:05 [a.py:6]", "Root"), ("(API pid=1)", "Echo"):
    for line in "Traceback (most recent call last):", '  File "a.py"', f"{error}Error: no":
        print(who, line)
sys.exit(3)
"""
    error = server(change).fails("replay")
    assert "/health was ready. It exited with status 3: RootError: no\nThen: EchoError" in error


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (
            "print('The engine died.') or os._exit(0)",
            "was driving it. It exited with status 0: The",
        ),
        ("500", "driven by `python drive.py`, which exited with status 1: urllib.error.HTTPError"),
        ("{}['lost']", "The server had raised KeyError: 'lost'"),
    ],
)
def test_a_failure_under_traffic_names_its_cause(server, answer, words):
    project = server(f"answer = lambda path: 200 if path == 'health' else {answer}")
    assert words in project.fails("replay")
    assert not (project / sample.TRACE).exists()


@pytest.mark.parametrize(
    ("status", "limit", "words"),
    [
        (404, "WRONG_ADDRESS", "answers 404 Not Found. Give `ready` a path"),
        (503, "NEVER_READY", "with no new kernel. It is not ready"),
    ],
)
def test_a_server_that_never_becomes_ready_is_an_error(server, monkeypatch, status, limit, words):
    monkeypatch.setattr(driving, limit, 0.5)
    assert words in server(f"answer = lambda path: {status}").fails("replay")


@pytest.mark.parametrize(
    "keys",
    [
        'drive = "true"',
        'ready = "127.0.0.1:8000"',
        'ready = "http://127.0.0.1:99999/"',
        'ready = "http://127.0.0.1.invalid/"',
    ],
)
def test_ready_must_be_a_url_on_the_loopback(project, keys):
    sample.write(project).edit("kbundle.toml", '"workload.py"]', f'"workload.py"]\n{keys}')
    assert "workloads.main.ready: " in project.fails("build", status=2)


def test_a_servers_log_of_being_polled_does_not_hide_a_stall(server, monkeypatch):
    monkeypatch.setattr(stalls, "QUIET", 0.6)
    change = "answer = lambda path: 503 if (polls.append(1) or len(polls) < 6) else 200; polls = []"
    assert "/health answers 503" in server(change).run("replay", status=1).stderr


def test_traces_from_before_servers_stay_valid():
    assert Workload("a", ("b",), tolerate=("c",)).definition == digest([("b",), {}, False])


def test_a_silent_workload_is_reported_with_its_stack_or_with_what_it_compiles(
    project, monkeypatch
):
    body = """
        import os, subprocess
        def stuck():
            while not os.path.exists(f"{os.path.dirname(os.environ['KBUNDLE_SESSION'])}/at"):
                pass
        def wait_for(word):
            return f"until [ -e ${{KBUNDLE_SESSION%/*}}/{word} ]; do sleep 0.05; done"
        scale("float32", 1)
        subprocess.run(["nvcc", "-c", wait_for("compiling"), "slow.cu"], executable="/bin/sh")
        stuck()
    """
    sample.write(project, body).edit("kbundle.toml", '"workload.py"]', '"workload.py"]\ntimeout=60')
    monkeypatch.setattr(stalls, "QUIET", 0.3)
    report = stalls.Stalls.report

    def release(self, *words):
        text = "\n".join(lines := report(self, *words))
        for name, sign in ("compiling", "is compiling slow.cu."), ("at", " in stuck\n      from "):
            if sign in text:
                (self._group.scratch / name).touch()
        return lines

    monkeypatch.setattr(following.Stalls, "report", release)
    project.run("build")
    said = project.run("replay").stderr
    assert "Workload main has shown no new kernel and no output for" in said
    assert "workload.py:13 in <module>" in said


def test_ctrl_c_says_that_the_recording_is_lost_and_leaves_no_server(server, listener):
    address = listener.getsockname()
    project = server(drive="get(1); print('Sent.'); import time; time.sleep(60)")
    with project.spawn(
        "replay", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert "Sent.\n" in process.stderr
        os.kill(process.pid, signal.SIGINT)
        assert "Nothing that workload main on h100 recorded" in process.stderr.read()
    assert process.returncode == 130
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
