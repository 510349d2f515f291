"""The rewards that `reward_funcs` can name without a file. Each first takes the settings of all of them."""

import math
import re
from collections.abc import Callable
from typing import Any

from suite.rewards.answers import is_right
from suite.rewards.judge import judge
from suite.rewards.row_answers import accepted_answers, answer_columns, row_answer

Options = dict[str, Any]


def accuracy(_: Options, /, completions: list[Any], **columns: Any) -> list[float | None]:
    """1 where the final answer equals the row's, else 0; None for a row that has no answer."""
    names = answer_columns(columns)
    rewards: list[float | None] = []
    for index, text in enumerate(_texts(completions)):
        answers = accepted_answers(row_answer({name: columns[name][index] for name in names}))
        rewards.append(float(any(is_right(text, answer) for answer in answers)) if answers else None)
    return rewards


def think_then_answer(_: Options, /, completions: list[Any]) -> list[float]:
    """1 for one <think> block followed by one <answer> block, and nothing else."""
    inside = "(?:(?!</?(?:think|answer)>).)*+"
    form = re.compile(rf"\s*<think>{inside}</think>\s*<answer>{inside}</answer>\s*", re.DOTALL)
    return [float(bool(form.fullmatch(text))) for text in _texts(completions)]


def repetition(options: Options, /, completions: list[Any]) -> list[float]:
    """The largest penalty, times the share of word n-grams that repeat an earlier one."""
    size = options["repetition_n_grams"]
    rewards = []
    for words in (text.lower().split() for text in _texts(completions)):
        grams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
        rewards.append((1 - len(set(grams)) / len(grams)) * options["repetition_max_penalty"] if grams else 0.0)
    return rewards


def soft_overlong(options: Options, /, completion_ids: list[list[int]]) -> list[float]:
    """DAPO's penalty: it falls from 0 to -1 over the last `soft_cache_length` tokens before `soft_max_length`."""
    slope = options["soft_cache_length"]
    room = options["soft_max_length"] - slope
    return [max(-1.0, min(0.0, (room - len(ids)) / slope)) for ids in completion_ids]


def cosine(
    options: Options, /, completions: list[Any], completion_ids: list[list[int]], **columns: Any
) -> list[float | None]:
    """Along a cosine from the value for the shortest completion to that for the longest, for right and for wrong."""

    def value(right: float, length: int) -> float:
        verdict = "correct" if right else "wrong"
        short = options[f"cosine_min_len_value_{verdict}"]
        long = options[f"cosine_max_len_value_{verdict}"]
        return long + (short - long) * (1 + math.cos(math.pi * min(1, length / options["cosine_max_len"]))) / 2

    verdicts = zip(accuracy(options, completions, **columns), completion_ids, strict=True)
    return [None if right is None else value(right, len(ids)) for right, ids in verdicts]


def whole_reply(answer: str | list[dict[str, Any]], opens_reasoning: bool) -> str:
    """The last turn with its reasoning, as these rewards read it. The chat template may have written its <think>."""
    message = {"content": answer} if isinstance(answer, str) else answer[-1]
    text = message["content"] or ""
    if reasoning := message.get("reasoning_content"):
        return f"<think>{reasoning}</think>{text}"
    return f"<think>{text}" if opens_reasoning and not text.lstrip().startswith("<think>") else text


def _texts(completions: list[Any]) -> list[str]:
    return [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]


NEED_ANSWERS = ("accuracy", "cosine")
SHAPING = ("format", "repetition", "soft_overlong")  # they do not say whether a task was solved
BUILT_IN: dict[str, Callable[..., Any]] = {
    "accuracy": accuracy,
    "format": think_then_answer,
    "repetition": repetition,
    "soft_overlong": soft_overlong,
    "cosine": cosine,
    "judge": judge,
}
