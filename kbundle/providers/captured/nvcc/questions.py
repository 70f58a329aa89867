"""Questions such as `nvcc --version`. Libraries choose kernels by the answers, so those ship."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence

from kbundle.model.builds import Build
from kbundle.model.encoding import compact
from kbundle.system.stand_ins import REAL_TOOLS
from kbundle.toolkit.building import TOOL
from kbundle.toolkit.finding import Tools
from kbundle.toolkit.home import Answer

NAME = "the answers of nvcc, ninja and c++"
_USUAL = {
    "nvcc": ["--version", "-V"],
    "ninja": ["--version"],
    "c++": ["--version", "-v", "-dumpversion", "-dumpfullversion -dumpversion", "-dumpmachine"],
}
"""A program asks some of these only where the compiler has another name than it had."""
_NINJA = Answer("ninja", ("--version",), 0, "1.11.1\n", "")
"""kbundle runs a ninja file itself, so shipping needs no ninja. It reads this release's syntax."""


def ask(tool: str, program: str, arguments: Sequence[str]) -> Answer:
    said = subprocess.run(
        [program, *arguments],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        env={**os.environ, REAL_TOOLS: "1", "LC_ALL": "C"},
    )
    if tool == "ninja" and said.returncode:
        return _NINJA
    return Answer(
        tool, tuple(arguments), said.returncode, *map(os.fsdecode, (said.stdout, said.stderr))
    )


def usual(tools: Tools) -> Iterator[Answer]:
    for tool, program in (("nvcc", tools.nvcc), ("ninja", tools.ninja), ("c++", tools.cxx)):
        if program:
            yield from (ask(tool, program, question.split()) for question in _USUAL[tool])
        elif tool == "ninja":
            yield _NINJA


def release_in(answers: Iterable[Answer]) -> str:
    """nvcc's."""
    said = "".join(answer.output for answer in answers if answer.tool == "nvcc")
    return match[1] if (match := re.search(r", V([\d.]+)", said)) else "unknown"


def as_build(answer: Answer) -> Build:
    question = {"the question": shlex.join([answer.tool, *answer.arguments])}
    return Build.of(TOOL, NAME, question).giving("", answer=compact(answer.to_json()))


def among(builds: Iterable[Build]) -> list[Answer]:
    own = (build for build in builds if (build.tool, build.name) == (TOOL, NAME))
    return [Answer.from_json(json.loads(build.read("answer"))) for build in own]
