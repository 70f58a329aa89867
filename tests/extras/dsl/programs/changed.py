"""Runs main.py once after each change. The imports are slow, so each run is a fork."""

import importlib
import json
import os
import runpy
import sys
import warnings
from functools import partial
from pathlib import Path

sys.path.insert(0, "")
importlib.import_module(sys.argv[1])
importlib.import_module("torch._dynamo")
# Importing quack starts CUDA. Unlike the real one, the test machine's survives a fork.
sys.modules["torch.cuda"]._is_in_bad_fork = lambda: False
for name, change in json.loads(sys.argv[2]).items():
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, name
        continue
    exec(change, {**sys.modules, "__name__": "__main__", "partial": partial})
    with warnings.catch_warnings(record=True) as caught:
        try:
            runpy.run_path("main.py", run_name="__main__")
            failure = []
        except Exception as error:
            failure = [f"{type(error).__name__}: {error}"]
    ours = [text for each in caught if (text := str(each.message)).startswith("kbundle")]
    Path(f"{name}.said").write_text("\n".join(ours + failure))
    os._exit(0)
