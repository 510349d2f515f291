"""Telling whether users' code was edited."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from suite.common.checksums import checksum


def code_digests(specs: Iterable[str]) -> dict[str, str]:
    """Of the files that the specs name, and of the modules beside them that they import.

    Their names start at that folder, so they are the same in a project that has moved and in a job's frozen copy.
    """
    working = Path(os.environ.get("HETSUITE_MODULES") or Path.cwd())
    digests: dict[str, str] = {}
    for spec in specs:
        place = spec.rpartition(":")[0]
        if place.endswith(".py"):
            root = Path(place).parent
            files = _with_imports(root, [Path(place)])
        else:
            root = next((Path(each) for each in sys.path if any(_module_files(Path(each), place))), working)
            files = set(_module_files(root, place))
            if root == working:  # an installed package is not followed further
                files = _with_imports(root, list(files))
        digests |= {str(file.relative_to(root)): checksum(file).crc32 for file in sorted(files) if file.is_file()}
    return digests


def _with_imports(root: Path, pending: list[Path]) -> set[Path]:
    found: set[Path] = set()
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += [file for name in _imported_names(root, path) for file in _module_files(root, name)]
    return found


def _imported_names(root: Path, path: Path) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return  # importing it will say so
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(root).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def _module_files(folder: Path, name: str) -> Iterator[Path]:
    """Those that importing a dotted name would run."""
    for part in name.split("."):
        yield from filter(os.path.isfile, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part
