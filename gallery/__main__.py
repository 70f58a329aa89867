"""Ships and serves every program, or the named ones, with no GPU, and prints a table."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import version
from pathlib import Path

from tests.extras.cuda_build import machine

PACKAGES = {
    "gpt": "torch",
    "generation": "transformers",
    "moe": "transformers",
    "diffusion": "diffusers",
    "flex-attention": "torch",
    "trainer": "transformers",
    "liger": "liger-kernel",
    "linear-attention": "flash-linear-attention",
    "cut-cross-entropy": "cut-cross-entropy",
    "torchao": "torchao",
    "bitsandbytes": "bitsandbytes",
    "gemlite": "gemlite",
    "flaggems": "flag-gems",
    "helion": "helion",
    "flash-attention": "flash-attn-4",
    "quack": "quack-kernels",
    "tilelang": "tilelang",
}
"""The package that each program shows."""
COLUMNS = ("Program", "Package", "Settings", "Candidates", "Bundle bytes", "Result")
KBUNDLE = (sys.executable, "-m", "kbundle")


class Failure(Exception):
    """Its message is the cause, in one line."""


class Program:
    """A copy in a temporary folder, which also takes the output of its commands."""

    def __init__(self, name: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"gallery-{name}-"))
        shutil.copytree(Path(__file__).with_name(name), self.folder, dirs_exist_ok=True)
        recipe = tomllib.loads((self.folder / "kbundle.toml").read_text())
        self.capture, self.workload = recipe["capture"], recipe["workloads"]["main"]
        self.bundle = self.folder / f"{recipe['name']}.kbundle"
        (self.device,) = recipe["devices"]

    def settings(self) -> str:
        given = self.capture | self.workload
        del given["run"]
        given |= {f"env.{name}": value for name, value in given.pop("env", {}).items()}
        return ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in given.items()) or "none"

    def ship(self) -> int:
        """Gives the number of candidates in the bundle."""
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        report = self._run("ship", ["--json"], os.environ | {"PATH": path})
        return json.loads(report)["prune"]["candidates"]

    def serve(self) -> None:
        variables = machine.environment(
            self.folder / "machine",
            device=self.device,
            gpus=self.workload.get("gpus", 1),
            bundle=self.bundle,
        )
        # Libraries would keep made-up timings in the user's own home.
        (home := self.folder / "home").mkdir()
        variables |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
        variables |= self.workload.get("env", {})
        consent = ["--host-code"] if self.capture.get("host_code") else []
        words = [str(self.bundle), "--on-miss", "error", *consent, "--", *self.workload["run"]]
        self._run("run", words, variables)
        shipped = {function.code for function in machine.shipped(self.bundle)}
        if not shipped & {launch.code for launch in machine.launches(variables)}:
            raise Failure("run: it launched nothing from the bundle")

    def _run(self, command: str, words: list[str], variables: dict[str, str]) -> str:
        done = subprocess.run(
            [*KBUNDLE, command, *words],
            cwd=self.folder,
            env=variables,
            capture_output=True,
            text=True,
        )
        output = done.stderr + done.stdout
        (self.folder / f"{command}.log").write_text(output)
        if done.returncode:
            raise Failure(f"{command}: {_cause(output) or f'exit status {done.returncode}'}")
        return done.stdout


def _cause(output: str) -> str:
    """The program's first exception, or else the error in kbundle's report."""
    traceback = output.partition("Traceback (most recent call last):")[2]
    raised = re.search(r"^(?:\[rank\d+\]: )?([\w.]*[A-Z]\w*: .+)", traceback, re.MULTILINE)
    reported = re.findall(r'"error": (".*?(?<!\\)")', output)
    cause = raised[1] if raised else json.loads(reported[-1]) if reported else ""
    return " ".join(cause.split()).replace("|", r"\|")


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _try(name: str) -> bool:
    program, package = Program(name), PACKAGES[name]
    described = f"`{name}`", f"{package} {version(package)}", program.settings()
    measured = "", ""
    try:
        measured = program.ship(), f"{program.bundle.stat().st_size:,}"
        program.serve()
    except Failure as failure:
        _print_row(*described, *measured, f"**failed** in {failure} (logs in {program.folder})")
        return False
    _print_row(*described, *measured, "served")
    shutil.rmtree(program.folder)
    return True


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(PACKAGES):
        sys.exit(f"There is no program {min(unknown)!r}. Choose from {', '.join(PACKAGES)}.")
    _print_row(*COLUMNS)
    _print_row(*["---"] * len(COLUMNS))
    served = [_try(name) for name in sys.argv[1:] or PACKAGES]
    sys.exit(0 if all(served) else 1)


if __name__ == "__main__":
    main()
