"""Whatever changes after `ship`, a served program has the code that stock torch would generate.

SEEDS=N tries N of torch's settings, and SEEDS=100 tries them all.
"""

import ast
import json
import os
import re
import subprocess

from tests.extras.cuda_build import machine
from tests.extras.cuda_build.test_programs import ORACLE, PROGRAMS

HITS = {
    *("attention", "layers", "plain", "trained", "opaque", "no attention"),
    *("shard 0 of 2", "gather 0 of 2", "tensor_parallel 0 of 2"),
    *("plain 0 of 2", "plain 1 of 2", "plain 0 of 4"),
}
CAUSES = {
    "FLASH_ATTENTION": "the use of efficient attention differs (shipped True, now False)",
    "order": "the order of the attention back ends differs",
    "argparse": "making it runs __main__.formula.<lambda>",
    "checkpointed": "making it runs __main__.allowed",
    "composite": "tracing it runs the kernels of own::composite",
    "late_backward": "what is registered for own::late differs",
    "only lowered": "the lowering of aten.erfinv.default differs (shipped absent, now <lambda> in",
    "only patched": "torch._inductor.compile_fx._recursive_post_grad_passes differs",
    "both passed": "making it runs __main__.Pass.",
    "gather 1 of 2": "the rank differs (shipped 0, now 1)",
    "gather 0 of 4": "the world size differs (shipped 2, now 4)",
}


def outcomes_of(program, *prefix):
    variables = machine.environment(program / "machines", bare=True) | ORACLE
    variables["TRITON_CACHE_DIR"] = str(program / "triton")
    command = [*prefix, "python", "main.py", os.environ.get("SEEDS", "4")]
    done = subprocess.run(command, cwd=program.folder, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads((program / "outcomes.json").read_text())


def statements(outcome):
    """Comments have paths. The hashes only name files in Inductor's caches."""
    hashes = re.compile(r"(?<='backend_hash': ')\w+|(?<=cache_dir\(\), ')\w\w', '\w+")
    return [ast.unparse(ast.parse(hashes.sub("", code))) for code in outcome["code"]]


def test_a_served_graph_is_stocks_after_any_change_and_a_miss_names_the_change(program):
    files = {"main.py": (PROGRAMS / "changes.py").read_bytes(), "helper.py": "value = lambda: 1"}
    workload = 'writes = ["outcomes.json"]'
    program.capture(files, table='untuned = "first"\nhost_code = true', workload=workload)
    program.write({"outcomes.json": ""}).json("replay")
    program.json("prune")
    shipped = json.loads((program / "outcomes.json").read_text())
    program.edit("helper.py", "1", "11")
    served = outcomes_of(program, "kbundle", "run", "app.kbundle", "--host-code", "--")
    stock = outcomes_of(program)

    assert [name for name in stock if statements(served[name]) != statements(stock[name])] == []
    unchanged = [name for name in shipped if statements(shipped[name]) == statements(stock[name])]
    assert set(unchanged) == HITS & set(shipped)
    assert not [name for name in HITS if served[name]["compiled"]]
    # torch 2.11 saves no entry of AOTAutograd's for tensor parallelism.
    hits = {name for name in served if served[name]["hit"] and "setting" not in name}
    assert hits == {name for name in HITS if stock[name]["saved"]}
    assert max(len(outcome["said"]) for outcome in served.values()) == 1
    for name, cause in CAUSES.items():
        assert cause in served[name]["said"][0]
