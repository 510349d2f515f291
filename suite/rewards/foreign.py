"""Rewards written for ms-swift or verl, as functions that take TRL's keywords."""

import collections
import inspect
import statistics
from collections.abc import Callable
from typing import Any

from suite.plugins.loading import call_by_keyword, declared, is_finite_number
from suite.rewards.row_answers import decoded, row_answer

_VERL_PLURALS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}


def adapt(found: Any) -> Any:
    if isinstance(found, type):
        return _from_ms_swift(found)
    if callable(found) and inspect.signature(found).parameters.keys() & {"solution_str", "solution_strs"}:
        return _from_verl(found)
    return found


def _from_ms_swift(kind: type) -> Callable[..., Any] | None:
    """The class is made once, and its instance gets the completions first and as text."""
    reward = kind(None) if "args" in inspect.signature(kind).parameters else kind()

    def call(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **others: Any) -> Any:
        chats = [
            _as_turns(prompt, "user") + _as_turns(completion, "assistant")
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        offered = others | {"messages": chats, "response_token_ids": completion_ids}
        return reward([chat[-1]["content"] for chat in chats], **declared(reward, offered))

    return call if callable(reward) else None


def _as_turns(value: Any, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": value}] if isinstance(value, str) else list(value)


def _from_verl(compute_score: Callable[..., Any]) -> Callable[..., Any]:
    """It scores one completion, or with plural names a batch. A mapping has a `score`, and numbers to log."""
    takes_batch = "solution_strs" in inspect.signature(compute_score).parameters

    def call(completions: list[Any], log_metric: Callable[[str, float], None], **others: Any) -> list[Any]:
        columns = {name: cells for name, cells in others.items() if isinstance(cells, list)}
        cases = [
            _verl_keywords(completion, {name: cells[index] for name, cells in columns.items()})
            for index, completion in enumerate(completions)
        ]
        if takes_batch:
            batch = {plural: [case[name] for case in cases] for name, plural in _VERL_PLURALS.items()}
            scores = list(call_by_keyword(compute_score, batch))
        else:
            scores = [call_by_keyword(compute_score, case) for case in cases]
        extras = collections.defaultdict(list)
        for name, value in (item for score in scores if isinstance(score, dict) for item in score.items()):
            if name != "score" and is_finite_number(value):
                extras[name].append(float(value))
        for name, values in extras.items():
            log_metric(name, statistics.fmean(values))
        return [score.get("score", score) if isinstance(score, dict) else score for score in scores]

    return call


def _verl_keywords(completion: Any, row: dict[str, Any]) -> dict[str, Any]:
    spec = decoded(row.get("reward_model"))
    turns = _as_turns(completion, "assistant")
    return {
        "data_source": row.get("data_source"),
        "solution_str": "\n".join(turn["content"] or "" for turn in turns),
        "ground_truth": spec.get("ground_truth") if isinstance(spec, dict) else row_answer(row),
        "extra_info": decoded(row.get("extra_info")) or {},
    }
