"""What Inductor chooses by timing is tuned once, and then followed. The oracle is stock."""

import json
import re

from tests.extras.cuda_build.test_programs import PROGRAMS, RUN, on_machine
from tests.project import ROOT

MAIN = ["python", "main.py"]


def kinds(names):
    return {name["kernel"].removeprefix("inductor.").partition("_")[0] for name in names}


def test_a_tuned_model_launches_what_stock_inductor_does_and_times_nothing(program, monkeypatch):
    def last_launches(*command, clock):
        on_machine(program, [*command, *MAIN], CLOCK=clock)
        return json.loads((program / "last.json").read_text())

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program.capture({"main.py": (PROGRAMS / "timed.py").read_bytes()}, table='untuned = "first"')
    report = program.json("ship", "--require-tuned", status=1)
    assert kinds(report["prune"]["untuned"]) >= {"padding", "template", "search"}
    asked = re.findall(r"asks for `(\w+)`", "".join(report["replay"]["notes"]))
    assert {"max_autotune_gemm", "coordinate_descent_tuning"} <= set(asked)
    assert [(each["work"], each["key"]) for each in report["replay"]["remaining"]] == [
        ("trace", "host_code")
    ]

    on_machine(program, ["kbundle", "tune"], CLOCK="on")
    results = json.loads((program / "tuning.json").read_text())["results"]
    assert kinds(results) == {"padding", "template", "fusion", "search"}
    program.json("replay")
    report = program.json("prune", "--require-tuned")
    padding = next(result["kernel"] for result in results if "padding" in result["kernel"])
    assert [each["tuned"] for each in program.json("why", "app.kbundle", padding)["choices"]] == [
        True
    ]
    served = last_launches(*RUN, "--", clock="off")
    assert served == last_launches(clock="on")
    assert any("tem_fused" in name for name, *_ in served)
    assert report["candidates"] == len(served)


COMBO = """
import os, torch
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime.benchmarking import benchmarker

def clock(*_, **__):
    assert os.environ["CLOCK"] == "on", "something is timed"
    return 1.0

if "CLOCK" in os.environ:
    benchmarker.benchmark = benchmarker.benchmark_gpu = clock
    TritonScheduling.benchmark_combo_kernel = lambda *_: (5 * clock(), 0.0, [])
options = {"combo_kernels": True, "benchmark_combo_kernel": True}
x, y = torch.ones(64, device="cuda"), torch.ones(96, device="cuda")
torch.compile(lambda x, y: (x.sin(), y.cos()), options=options)(x, y)
"""


def test_kernels_are_combined_until_a_race_says_that_it_is_slower(program, monkeypatch):
    def launched():
        *_, report = map(program.json, ("replay", "prune"))
        served, _ = on_machine(program, [*RUN, "--", *MAIN], CLOCK="off")
        return kinds(report["untuned"]), len(served)

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program.capture({"main.py": COMBO}, table='untuned = "first"')
    untuned, launches = launched()
    assert ("combo" in untuned, launches) == (True, 1)
    on_machine(program, ["kbundle", "tune"], CLOCK="on")
    untuned, launches = launched()
    assert ("combo" in untuned, launches) == (False, 2)
