"""Copies of Python files and of the modules around them that they import, in a mirror of their folders.

All else in those folders is linked, so that a file still finds its data through `__file__`.
"""

import ast
import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

_MOST_LINKS = 500  # in one folder; beyond it, only what the code names is linked
_PROJECT_MARKS = (".git", "pyproject.toml")


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._copied: set[Path] = set()
        self._mirrored: set[Path] = set()  # folders
        self._words: set[str] = set()  # parts of the texts in the code, which may name files

    def place(self, path: Path) -> Path:
        return self.folder / path.relative_to(path.anchor)

    def add_file(self, path: Path) -> Path:
        """Return the copy's path."""
        path = path.parent.resolve() / path.name
        if path.suffix == ".py":
            self._add_code(path, _levels(path.parent))
        else:
            self._copy(path)
        return self.place(path)

    def add_module(self, name: str) -> None:
        """One of the working folder. An installed one is not copied."""
        for path in _module_files(Path.cwd(), name):
            self._add_code(path, _levels(Path.cwd()))

    def link_the_rest(self) -> None:
        for folder in self._mirrored:
            entries = []
            with contextlib.suppress(OSError):  # it may not be listed
                entries = list(folder.iterdir())
            for entry in entries:
                wanted = entry.name != "__pycache__" and (len(entries) <= _MOST_LINKS or entry.name in self._words)
                if wanted and not self.folder.resolve().is_relative_to(entry) and not self.place(entry).exists():
                    self.place(entry).symlink_to(entry)

    def _copy(self, path: Path) -> None:
        self.place(path).parent.mkdir(parents=True, exist_ok=True)
        if path not in self._copied:
            shutil.copy(path, self.place(path))
        self._copied.add(path)

    def _add_code(self, first: Path, levels: list[Path]) -> None:
        pending = [first]
        while pending:
            if (path := pending.pop()) in self._copied:
                continue
            self._copy(path)
            self._mirrored |= {folder for folder in path.parents if folder.is_relative_to(levels[-1])}
            try:
                nodes = list(ast.walk(ast.parse(self.place(path).read_bytes())))
            except (SyntaxError, ValueError):
                continue  # importing it will say so, if it is imported
            texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
            texts = {text for text in texts if re.fullmatch(r"[\w./-]{1,100}", text)}
            self._words |= {word for text in texts for word in text.split("/")}
            pending += _imported(path, nodes, texts, levels)


def _levels(folder: Path) -> list[Path]:
    """From a folder up to the top of its project, or to the working folder."""
    above = [folder, *folder.parents]
    project = next((level for level in above if any((level / mark).exists() for mark in _PROJECT_MARKS)), folder)
    return above[: 1 + max(above.index(top) for top in (project, Path.cwd()) if top in above)]


def _imported(path: Path, nodes: Iterable[ast.AST], texts: set[str], levels: list[Path]) -> Iterator[Path]:
    """What the file may import. A text may be a folder for sys.path, or a name for importlib."""
    named = [level / text for level in levels for text in texts if not text.startswith("/") and ".." not in text]
    bases = {path.parent, *levels, *filter(os.path.isdir, named)}
    names = {text.removesuffix(".py") for text in texts if "/" not in text}
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found = {".".join(filter(None, [node.module, alias.name])) for alias in node.names}
            if not node.level:
                names |= found
            elif node.level < len(path.parents):  # a relative import
                for name in found:
                    yield from _module_files(path.parents[node.level - 1], name)
    for base in bases:
        for name in names:
            yield from _module_files(base, name)


def _module_files(base: Path, name: str) -> Iterator[Path]:
    """Those that importing a dotted name from `base` would run."""
    for part in name.split("."):
        if not part.isidentifier():
            return
        with contextlib.suppress(OSError):
            yield from filter(Path.is_file, (base / f"{part}.py", base / part / "__init__.py"))
        if not os.path.isdir(base := base / part):  # noqa: PTH112 - Path.is_dir raises where it may not look
            return
