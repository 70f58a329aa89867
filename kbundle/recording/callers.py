"""Finds the line of the user's own code, such as a test, that led into a library."""

import os
import sys
import threading
import traceback
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def users_line(root: Path) -> tuple[str, int] | None:
    """Return the innermost line of the running test, or else of the project's own files.

    The project is `root` and the current folder, without any packages that are installed there.
    Autograd's threads run none of the user's code, so the main thread's stack is searched next.
    """
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    stacks = (traceback.walk_stack(start) for start in (sys._getframe(), main) if start)
    lines = [(frame.f_code.co_filename, line) for stack in stacks for frame, line in stack]
    lines = [(os.path.abspath(file), line) for file, line in lines if os.path.exists(file)]
    # pytest names the test's file from its root folder, which need not be the current one.
    test = Path(os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[0]).name
    in_test = (place for place in lines if Path(place[0]).name == test)
    in_project = (place for place in lines if _is_in_project(Path(place[0]), root))
    return next(in_test, None) or next(in_project, None)


def _is_in_project(file: Path, root: Path) -> bool:
    # The project's folder may hold Python itself, and scripts such as `pytest`.
    tools = Path(sys.executable).parent, Path(os.__file__).parent, Path(__file__).parents[1]
    if _INSTALLED.intersection(file.parts) or any(map(file.is_relative_to, tools)):
        return False
    return any(file.resolve().is_relative_to(folder.resolve()) for folder in (root, Path.cwd()))
