"""Labels the folders that a build names, so that they are the same on every machine."""

from __future__ import annotations

import re

CWD, PACKAGES, PYTHON, TOOLKIT = "<cwd>", "<packages>", "<python>", "<toolkit>"
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_WHEEL = re.compile(r".*/(?:site|dist)-packages/nvidia/(?:cu\d+|cuda_\w+)(?=/|$)")
_PYTHON = re.compile(r".*/include/(python3\.\d+\w*)(?=/|$)")
_SYSTEM = re.compile(
    r"/(?:usr/(?:local/)?)?(?:include|lib(?:64|exec)?|bin|share|etc|proc|sys|dev|[\w-]+-linux-gnu)"
    r"(?=/|$)"
)
_STANDARD = re.compile(r"/(?:usr/(?:local/)?)?(?:include(?:/.*)?|lib(?:64)?(?:/\w+-linux-gnu)?)")
"""Matches the folders that a build may name and that are the system's. Not all of /usr is, since a
program may be installed there."""
_TOOLKIT_SUBFOLDER = r"(?=/(?:bin|extras|include|lib|lib64|nvvm|targets)(?:/|$))"
_REDUNDANT = re.compile(r"(?<=/)(?:\./|/)+|^(?:\./+)+")


class Roots:
    """The labels of one build's folders.

    An installed package is labelled by its name, and any other folder by a number in order of
    appearance, such as `<1>`. The toolkit, Python's headers and the system's folders are
    `is_given`: production need not have them, so no key covers their content.
    """

    def __init__(self, folder: str, toolkits: list[str]) -> None:
        self.paths = {CWD: folder}
        """The path of each folder whose content matters, by label."""
        self.python = ""
        """The name of the folder with Python's headers, such as "python3.12", if one is named."""
        self._toolkit = re.compile(f"(?:{'|'.join(map(re.escape, toolkits))}){_TOOLKIT_SUBFOLDER}")
        self._numbered: dict[str, str] = {}

    def label(self, folder: str) -> str:
        """Return the label of a folder that the build names: its path with the root replaced."""
        if not (folder := tidy(folder)).startswith("/"):
            return CWD if folder in ("", ".") else f"{CWD}/{folder}"
        if match := _WHEEL.match(folder):
            root = TOOLKIT
        elif match := _PACKAGE.match(folder):
            root = f"{PACKAGES}/{match[1]}"
            root += "'" * (self.paths.get(root, match[0]) != match[0])
            self.paths[root] = match[0]
        elif match := _PYTHON.match(folder):
            root, self.python = PYTHON, match[1]
        elif match := self._toolkit.match(folder):
            root = TOOLKIT
        elif _STANDARD.fullmatch(folder):
            return folder
        else:
            root = self._numbered.setdefault(folder, f"<{len(self._numbered) + 1}>")
            self.paths[root] = folder
            return root
        return root + folder[match.end() :]

    def path(self, label: str) -> str:
        """Return the path that a label stands for on this machine."""
        root, rest = split(label)
        return self.paths.get(root, root) + rest

    def is_given(self, path: str) -> bool:
        if _PACKAGE.match(path):
            return bool(_WHEEL.match(path))
        return any(pattern.match(path) for pattern in (_PYTHON, self._toolkit, _SYSTEM))


def split(label: str) -> tuple[str, str]:
    """Split a label into its root, which is empty for an absolute path, and the rest."""
    end = label.find("/", len(PACKAGES) + 1 if label.startswith(PACKAGES) else 0)
    return (label, "") if end < 0 else (label[:end], label[end:])


def tidy(path: str) -> str:
    """Normalize a path. Unlike `normpath`, this keeps each `..`, which may follow a link."""
    return _REDUNDANT.sub("", path).removesuffix("/.").rstrip("/") or path[:1]


def is_pythons(path: str) -> bool:
    return bool(_PYTHON.match(path))
