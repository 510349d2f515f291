"""Newer versions of FlashAttention than torch's own. Its switch puts one behind the calls that attention makes."""

import importlib.util
import logging
import warnings
from collections.abc import Callable

from torch.nn import attention

from suite.common.notices import notify

log = logging.getLogger(__name__)

# torch's name for each, and its module. The first that works is used: FA3 runs only on Hopper, which it was tuned for.
_MODULES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
_untried = list(_MODULES)


def choose(check: Callable[[], object]) -> None:
    """Use an installed version for which `check` raises nothing, or else torch's own. The switch is process-wide.

    Call it for each model. If the version in use fails for a later model, torch's own takes over.
    """
    if active := attention.current_flash_attention_impl():
        _try(active, check)
        return
    names = [name for name in _untried if _is_installed(_MODULES[name])]
    _untried.clear()
    for name in names:
        if _try(name, check):
            return


def _try(name: str, check: Callable[[], object]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's, that its kernels are overridden
            attention.activate_flash_attention_impl(name)
        check()
    except Exception as error:  # these packages compile at their first call, and fail in many ways
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
        log.warning("%s failed its check", name, exc_info=True)
        notify(f"{_title(name)} is installed but is not used, so attention may be slower: {_first_line(error)}")
        return False
    log.info("attention uses %s", _title(name))
    return True


def in_use() -> str:
    return _title(attention.current_flash_attention_impl() or "FA2")


def _title(name: str) -> str:
    return name.replace("FA", "FlashAttention-")


def _first_line(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).partition("\n")[0] or type(cause).__name__


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of its parent package
        return False
