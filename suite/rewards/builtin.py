"""The rewards that `reward_funcs` can name without a file."""

import re
from fractions import Fraction
from typing import Any

ANSWER_COLUMNS = ("solution", "answer", "ground_truth", "target", "response", "output")

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
_MARKED = re.compile(r"####[ \t]*([-$.]*\d[^\n]*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>((?s:.){0,500}?)</answer>")


def accuracy(completions: list[Any], **columns: Any) -> list[float | None]:
    """1 where the final answer equals the row's, else 0; None for a row that has no answer."""
    present = [columns[name] for name in ANSWER_COLUMNS if name in columns]
    if not present:
        raise ValueError(f"the rows have no column with the right answer. Name it one of: {', '.join(ANSWER_COLUMNS)}")
    answers = [
        next((value for value in values if value not in (None, "")), None) for values in zip(*present, strict=True)
    ]
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [
        None if answer is None else float(_is_right(text, str(answer)))
        for text, answer in zip(texts, answers, strict=True)
    ]


def _is_right(reply: str, solution: str) -> bool:
    answer = _plain(_marked(solution) or solution)
    reply = reply.rpartition("</think>")[2]
    marked = _marked(reply)
    if not _NUMBER.fullmatch(answer):
        return _plain(marked or reply).casefold() == answer.casefold()
    numbers = _NUMBER.findall(_plain(marked or ""))[:1] or _NUMBER.findall(reply)[-1:]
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


BUILT_IN = {"accuracy": accuracy}
