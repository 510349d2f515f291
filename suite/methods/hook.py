"""Calling one piece of a user's method, and saying what went wrong in it."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError, RunError
from suite.common.metrics import Mean, Metrics, combine
from suite.plugins.loading import call_by_keyword, declared, load

_CALLERS = (__name__, call_by_keyword.__module__, "contextlib")  # left out of a traceback


@dataclass(frozen=True)
class Hook:
    name: str  # for messages
    function: Callable[..., Any]

    def declares(self, keyword: str) -> bool:
        return keyword in declared(self.function, {keyword: None})

    def __call__(self, **offered: Any) -> Any:
        for parameter in inspect.signature(self.function).parameters.values():
            named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if named and parameter.default is parameter.empty and parameter.name not in offered:
                raise ConfigError(f"{self.name} takes `{parameter.name}`, but may take only {', '.join(offered)}.")
        with self.blamed(offered):
            return call_by_keyword(self.function, offered)

    @contextlib.contextmanager
    def blamed(self, offered: Mapping[str, Any] = {}) -> Iterator[None]:
        """Around the user's code. Errors of the run that pass through it stay as they are."""
        try:
            yield
        except (ConfigError, RunError):
            raise
        except (Exception, SystemExit) as error:
            frames = error.__traceback__
            while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in _CALLERS:
                frames = frames.tb_next
            trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            unset = [f"`{name}`" for name, value in declared(self.function, offered).items() if value is None]
            hint = f" In this run it gets None for {', '.join(unset)}." if unset else ""
            raise RunError(f"{self.name} raised an error.{hint}\n{trace}") from None


@functools.cache
def load_hook(key: str, spec: str) -> Hook:
    """`key` is the config key that names it."""
    function, name = load(key, spec), f"`{key}: {Path(spec).name}`"
    if not callable(function):
        raise ConfigError(f"{name} is neither a function nor a class.")
    return Hook(name, function)


def metric_logger(metrics: Metrics) -> Callable[[str, Any], None]:
    """The `log_metric` that adds to `metrics`. All values that a step logs under one name are averaged."""

    def log_metric(name: str, value: Any) -> None:
        values = value.tolist() if hasattr(value, "tolist") else value
        metrics.update(combine([metrics, {f"method/{name}": Mean.of(values)}]))

    return log_metric
