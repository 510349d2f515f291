"""The tokens with which a chat template ends an assistant's turn and frames its reasoning, found by rendering."""

import re
from collections.abc import Callable, Iterable

from suite.data.dialect import ANSWER, ARGUMENT, ASKED, CALL, QUESTION, REPLY, RESULT, SAID, THOUGHT, Dialect
from suite.data.messages import ChatMessage

_NEVER = "(?!)"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or _NEVER)


class TurnMarks:
    """`render` takes messages and whether to add the generation prompt. `added` has the tokenizer's added tokens."""

    def __init__(
        self, render: Callable[[list[ChatMessage], bool], str], dialect: Dialect, added: list[str], stops: list[str]
    ) -> None:
        self._render = render
        # A stop token that is ordinary text, such as a letter, ends sampling, but no turn of a template.
        stops = [token for token in stops if token in added] or stops
        rounds = render([QUESTION, ANSWER, QUESTION, ANSWER], False) or render([QUESTION, ANSWER], False)
        self.tokens = [token for token in added if token.strip() and token in rounds]  # the template's own markup
        self._added = any_of(token for token in added if token.strip())
        self.think_tags = self._find_think_tags(dialect)
        # gpt-oss ends its reasoning with <|end|>, as it does an earlier turn. Sampling must go on after that.
        self._inner = {token for text in self.think_tags for token in self._added.findall(text)}

        last = self._after([QUESTION, ANSWER], SAID)
        earlier = self._after([QUESTION, ANSWER, QUESTION], SAID, until=ASKED)
        ends = [self._end_of(last, stops)]
        if not any_of([*stops, *ends]).search(earlier):
            ends.append(self._end_of(earlier, stops))
        # GLM writes no end: a turn runs until the model writes the next role's token.
        unended = not last.strip()
        self.missing_after_answer = self.missing_after_call = self._leading(earlier) if unended else ""
        if dialect.writes_calls:
            call = self._after([QUESTION, CALL], ARGUMENT)
            answered = self._after([QUESTION, CALL, REPLY], ARGUMENT, until=RESULT)
            if unended:
                self.missing_after_call = self._leading(answered.removeprefix(call.rstrip()))
                ends.append(self.missing_after_call)
            elif not any_of([*stops, *ends]).search(answered):
                ends += self._added.findall(call)[-1:]
        self.end = any_of([*stops, *ends])
        self.stops = [token for token in ends if token and token not in self._inner]

    def _after(self, messages: list[ChatMessage], start: str, until: str = "") -> str:
        following = self._render(messages, False).partition(start)[2]
        return following.partition(until)[0] if until else following

    def _leading(self, text: str) -> str:
        found = self._added.match(text.lstrip())
        return found[0] if found else ""

    def _end_of(self, following: str, stops: list[str]) -> str:
        """The token that follows an answer, unless it only ends a part of a turn, and a stop token comes later."""
        token = self._leading(following)
        return "" if token in self._inner and any_of(stops).search(following) else token

    def _find_think_tags(self, dialect: Dialect) -> dict[str, str]:
        """What the model writes around its reasoning, if that is not <think>, and the tag that each text stands for."""
        if not dialect.reasoning_key:
            return {}
        prompt = self._render([QUESTION], True).partition(ASKED)[2]
        reasoned = self._after([QUESTION, ANSWER | {dialect.reasoning_key: THOUGHT}], ASKED, until=SAID)
        opening, _, closing = reasoned.partition(THOUGHT)
        if "</think>" in closing:
            return {}
        plain = self._after([QUESTION, ANSWER], ASKED, until=SAID)
        tags = {closing: "</think>", opening.removeprefix(prompt): "<think>", plain.removeprefix(prompt): ""}
        return {
            text.strip(): tag for text, tag in tags.items() if self._added.search(text) and not prompt.startswith(text)
        }
