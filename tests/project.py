"""A user's project in a temporary folder, and the commands that they run on it."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from click.testing import CliRunner

from kbundle.cli.main import main

ROOT = Path(__file__).parent.parent
RECIPES = ROOT / "recipes"


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.folder / name

    def write(self, files):
        """Write files by name. Text is dedented; bytes are written as they are."""
        for name, content in files.items():
            (path := self / name).parent.mkdir(parents=True, exist_ok=True)
            text = isinstance(content, str)
            path.write_bytes(textwrap.dedent(content).lstrip("\n").encode() if text else content)
        return self

    def edit(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def run(self, *words, status=0):
        """Run a command in this process, from the project's folder, and check its exit status."""
        with contextlib.chdir(self.folder):
            result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *words, status=0):
        end = words.index("--") if "--" in words else len(words)
        return json.loads(self.run(*words[:end], "--json", *words[end:], status=status).stdout)

    def fails(self, *words, status=1):
        """The error that a command ends with."""
        return self.run(*words, status=status).stderr.rpartition("error: ")[2]

    def spawn(self, *words, env=None, **options):
        """Start a command as a process of its own."""
        return subprocess.Popen(
            [sys.executable, "-m", "kbundle", *map(str, words)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        )
