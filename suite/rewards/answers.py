"""Whether a reply's final answer is the right one."""

import functools
import importlib
import importlib.util
import re
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
_MARKED = re.compile(r"####[ \t]*([-$.]*\d[^\n]*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>((?s:.){0,500}?)</answer>")


def is_right(reply: str, solution: str) -> bool:
    answer = _plain(_marked(solution) or solution)
    reply = reply.rpartition("</think>")[2]
    marked = _marked(reply)
    if not _NUMBER.fullmatch(answer):
        return _plain(marked or reply).casefold() == answer.casefold() or _equal_as_maths(reply, solution)
    numbers = _NUMBER.findall(_plain(marked or ""))[:1] or _NUMBER.findall(reply)[-1:]
    if marked and "\\" in _plain(marked) and _math_verify():  # such as \boxed{\sqrt{4}}
        return _equal_as_maths(reply, solution)
    return any(len(number) < 100 and _value(number) == _value(answer) for number in numbers)


def _marked(text: str) -> str | None:
    """The last answer given as GSM8K's `#### 72`, as \\boxed{72} or in <answer> tags."""
    found = _MARKED.findall(text)
    return "".join(found[-1]) if found else None


def _plain(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("{,}", ",")
    return " ".join(text.replace("\\$", "").replace("$", "").split()).removesuffix(".")


def _value(number: str) -> Fraction:
    return Fraction(number.replace(",", "").replace("$", ""))


def _equal_as_maths(reply: str, solution: str) -> bool:
    if not (library := _math_verify()):
        return False
    answer = library.parse(f"${(_marked(solution) or solution).strip('$ ')}$")
    return bool(answer) and library.verify(answer, library.parse(reply))


@functools.cache
def _math_verify() -> Any:
    return importlib.import_module("math_verify") if importlib.util.find_spec("math_verify") else None
