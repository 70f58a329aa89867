"""Follows docs/tutorial.md, and holds each command's output to what the page shows.

A `python` block is the program, a `diff` block edits the recipe, and a `console` block has commands
with their output. The `sh` block installs what this environment has already, so it is not run.
"""

import os
import re
import subprocess
import sys

from kbundle.isolation.starting import best_level
from tests.extras.cuda_build import machine
from tests.project import ROOT

PAGE = ROOT / "docs/tutorial.md"
PROGRESS = r"^\w+ing: \d+ of \d+$"
VARYING = [
    r"\b[\d.]+ (?:m?s|kB)\b",
    r"\b\d+\.\d+\.\d+\b",
    r"\(\d+ compiled, \d+ cached\)",  # Tests share a cache.
    r"─+",
]


def comparable(output):
    """Put the output on one line, since the page wraps it, and mask what varies between runs."""
    words = re.sub(PROGRESS, "", output, flags=re.MULTILINE).split()
    return re.sub("|".join(VARYING), "#", " ".join(words))


def run_and_compare(app, command, shown):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    needs_gpu = command.startswith("kbundle run")
    variables = machine.environment(app / "../gpu") if needs_gpu else os.environ | {"PATH": path}
    done = subprocess.run(
        ["sh", "-c", f"{command} 2>&1"],
        cwd=app.folder,
        env=variables,
        capture_output=True,
        text=True,
    )
    pattern = ".*".join(re.escape(part.strip()) for part in comparable(shown).split("..."))
    report = f"$ {command}\n{done.stdout}\nThe page shows:\n{shown}"
    assert re.fullmatch(pattern, comparable(done.stdout)), report
    assert done.returncode == (1 if "\nerror: " in shown else 0), report


def test_each_command_of_the_tutorial_prints_what_the_page_shows(program):
    page, can_write = PAGE.read_text(), best_level() == "overlay"
    if not can_write:
        # The page tells the reader of such a machine to delete the program's write.
        page = re.sub(r"^(with open\(|Note  ).*\n.*\n", "", page, flags=re.MULTILINE)
    subcommands = set()
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if kind == "python":
            program.write({"model.py": text})
        elif kind == "diff":
            program.edit("kbundle.toml", *(line[1:] for line in text.splitlines()))
        elif kind == "console":
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                assert not (program / "log.txt").exists()
                run_and_compare(program, command, shown)
                subcommands.add(command.split()[1])
        else:
            assert "pip install" in text
    assert subcommands >= {"init", "ship", "inspect", "why", "check", "run"}
    assert (program / "log.txt").exists() == can_write
