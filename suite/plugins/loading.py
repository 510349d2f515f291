"""Finding users' code by its spec, `file.py:name` or `module:name`, and calling it."""

import ast
import asyncio
import difflib
import functools
import importlib
import importlib.util
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from suite.common.errors import ConfigError


def check_spec(key: str, spec: str, kind: str = "function") -> None:
    """What can be told without running the user's code. `key` is the config key that names it."""
    place, _, name = spec.rpartition(":")
    if not place or not name.isidentifier():
        raise ConfigError(f"`{key}` has {spec!r}. Write file.py:{kind} or module:{kind}.")
    if not place.endswith(".py"):
        return
    try:
        nodes = list(ast.walk(ast.parse(Path(place).read_bytes(), place)))
    except OSError as error:
        raise ConfigError(f"`{key}`: cannot read {place}: {error.strerror}. Paths start at {Path.cwd()}.") from None
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"`{key}`: {place} is not valid Python: {error}.") from None
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
    mentioned = {getattr(node, field, None) for node in nodes for field in ("id", "name", "asname")}
    if not mentioned & {name, "*", "globals"}:
        close = difflib.get_close_matches(name, defined, n=1) or defined
        raise ConfigError(f"`{key}`: {place} has no {kind} {name}. It has: {', '.join(close) or 'none'}.")


def load(key: str, spec: str, prepare: Callable[[Any], Any] = lambda found: found) -> Any:
    """The object that `spec` names, after `prepare`, whose errors are also the user's. A file is imported once."""
    place, _, name = spec.rpartition(":")
    _let_forks_be_terminated()
    try:
        return prepare(getattr(_import(place), name))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f" at line {lines[-1]}" if lines else ""
        problem = f"`{key}`: cannot load {spec}: {type(error).__name__}{where}: {error}"
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "swift":
            problem += ". Remove the imports from swift, the base class and the `orms` lines: none is needed"
        if isinstance(error, ImportError) and (top := (error.name or "").partition(".")[0]) in ("suite", "launchers"):
            problem += f". hetsuite has a package named `{top}`, which hides yours: rename yours"
        raise ConfigError(problem) from None


def declared(function: Callable[..., Any], offered: Mapping[str, Any]) -> Mapping[str, Any]:
    """The offered keywords that the function names, or all if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


def check_offered(function: Callable[..., Any], offered: Sequence[str], label: str, kind: str) -> None:
    """Refuse a function that needs an argument which no call would give it. `kind` is such as "a reward"."""
    for name, parameter in inspect.signature(function).parameters.items():
        gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not gathers and name not in offered:
            problem = f"{label} takes `{name}`, but {kind} gets only {', '.join(offered)}"
            raise ConfigError(f"{problem}. Rename the argument, or a column with `columns: {{yours: {name}}}`.")


def call_by_keyword(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    return awaited(function(**declared(function, offered)))


def awaited(result: Any) -> Any:
    """The result of a plain or an async function."""
    if not inspect.isawaitable(result):
        return result
    task = asyncio.ensure_future(result, loop=event_loop())
    try:
        return event_loop().run_until_complete(task)
    finally:
        task.cancel()  # after a time-out


def then(
    call: Callable[[], Any], finish: Callable[[Any], Any], on_error: Callable[[BaseException], Any] | None = None
) -> Any:
    """`finish` of a plain call's result. For an async call, an awaitable of that, which can run beside others."""

    def failed(error: BaseException) -> Any:
        if on_error is None:
            raise error
        return on_error(error)

    async def later(pending: Awaitable[Any]) -> Any:
        try:
            result = await pending
        except (Exception, SystemExit) as error:
            return failed(error)
        return finish(result)

    try:
        result = call()
    except (Exception, SystemExit) as error:
        return failed(error)
    return later(result) if inspect.isawaitable(result) else finish(result)


def is_finite_number(value: Any) -> bool:
    """Whether what a plug-in returned is one number, of Python's, NumPy's or torch's."""
    try:
        return not isinstance(value, str | bytes) and math.isfinite(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # torch raises the middle two for several numbers
        return False


# One for all calls, since the clients that a plug-in keeps are bound to the loop that made them.
event_loop: Callable[[], asyncio.AbstractEventLoop] = functools.cache(asyncio.new_event_loop)


@functools.cache
def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        sys.path.append(os.environ.get("HETSUITE_MODULES") or str(Path.cwd()))  # a queued job's frozen copy
        return importlib.import_module(place)
    file = Path(place).absolute()
    sys.path.append(str(file.parent))  # for the file's neighbours
    # Under its own name, by which a spawned process finds it again, unless another module has that name.
    found = None if "." in file.stem else importlib.util.find_spec(file.stem)
    if found and found.origin == str(file):
        return importlib.import_module(file.stem)
    spec = importlib.util.spec_from_file_location(f"hetsuite_plugin_{len(sys.modules)}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _let_forks_be_terminated() -> None:
    """A run's processes outlast Slurm's SIGTERM, but multiprocessing ends its forks with that signal.

    It is blocked during the fork, or one that came before the child had dropped the handler would be lost."""
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
