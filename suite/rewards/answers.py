"""Whether a reply's final answer is the right one."""

import functools
import importlib
import importlib.util
import re
import threading
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
# One number among plain words, as in "about 72 clips"; not 2x, 3^2 or "1 or 2".
_QUANTITY = re.compile(rf"(?:[A-Za-z ,:']*[ :])?({_NUMBER.pattern})(?:%|(?: [A-Za-z]{{2,}})*)")
_HASHES = re.compile(r"(?<!#)####[ \t]*([^#\n]+)\s*\Z")  # on the last line only: elsewhere it is a heading
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def is_right(reply: str, solution: str) -> bool:
    reply = reply.rpartition("</think>")[2]
    given, wanted = _marked(reply), _marked(solution) or solution
    if (answer := _quantity(wanted)) is not None:
        number = _quantity(given) if given else _quantity("".join(_NUMBER.findall(reply)[-1:]))
        if number is not None or not given:
            return number == answer
    return _plain(given or reply).casefold() == _plain(wanted).casefold() or _equal_as_maths(given, reply, wanted)


def _marked(text: str) -> str | None:
    """The answer in the last <answer> tags, the last \\boxed{...}, or GSM8K's closing `#### 72`."""
    if tagged := _TAGS.findall(text):
        return _marked(tagged[-1]) or tagged[-1]
    _, boxed, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if boxed else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:place]
    return found[1] if (found := _HASHES.search(text)) else None


def _quantity(text: str) -> Fraction | None:
    """The value of a text that states one number, after any last equals sign."""
    text = _plain(text).rpartition("=")[2].strip()
    found = _QUANTITY.fullmatch(text) if len(text) < 200 else None
    return Fraction(found[1].replace(",", "")) if found else None


def _plain(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\text\{([^{}]*)\}", r" \1", text).replace("{,}", ",").replace("\\%", "%")
    return " ".join(text.replace("\\$", "").replace("$", "").split()).removesuffix(".")


def _equal_as_maths(given: str | None, reply: str, wanted: str) -> bool:
    if not (library := _math_verify()):
        return False
    # Its time limit is an alarm, which only the main thread may set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    texts = (f"\\boxed{{{text.strip('$ ')}}}" if text else reply for text in (wanted, given))
    answer, found = (library.parse(text, parsing_timeout=seconds) for text in texts)
    return bool(answer) and library.verify(answer, found, timeout_seconds=seconds)


@functools.cache
def _math_verify() -> Any:
    return importlib.import_module("math_verify") if importlib.util.find_spec("math_verify") else None
