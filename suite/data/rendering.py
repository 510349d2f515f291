"""A chat as its template writes it: where the assistant's turns lie in that text, and what the text leaves out."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from suite.data.dialect import THOUGHT
from suite.data.pieces import MARK, MarkedChat, Piece
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.template import ChatTemplate, shared_length

TextSpan = tuple[int, int]  # characters, the end excluded

NO_END = "the chat template ends its answer with no stop token; set `chat_template`"
_NOT_FOUND = "an answer cannot be found in what the chat template renders; set `chat_template`"
_OPEN_THINK = re.compile(r"<think>\s*\Z")
_OWN_TEMPLATE = "set `chat_template` to one that keeps it"


@dataclass(frozen=True)
class Written:
    text: str
    spans: dict[int, TextSpan]  # of assistant turns, by their index: from after the generation prompt to the end token
    lost: list[Piece]


class Rendering:
    """The chat is one that the template's dialect has adapted."""

    def __init__(self, template: ChatTemplate, chat: Chat, generation_prompt: bool = False) -> None:
        self._template, self._chat, self._generation_prompt = template, chat, generation_prompt
        self.text = self._render(chat)

    def written(self, turns: list[int]) -> Written:
        """Exactly the template's text, with the spans of those turns."""
        spans = {index: self._span(index) for index in turns}
        lost = [piece for piece, at in self._places if piece.text and (at is None or not piece.is_in(self.text))]
        late = [piece for index in turns for piece, at in self._own(index) if at > self._next_turn(index)]
        return Written(self.text, spans, lost + [piece._replace(kind="late") for piece in late])

    def as_generated(self, turns: list[int]) -> Written:
        """With the last answer as the model has to write it: after the prompt of inference, and with an end token."""
        whole = self.written(turns)
        last = len(self._chat.messages) - 1
        if last not in turns:
            return whole
        if whole.lost and last:
            whole = min(whole, self._after_prompt(whole), key=lambda written: len(written.lost))
        marks = self._template.marks
        end = marks.missing_after_call if "tool_calls" in self._chat.messages[last] else marks.missing_after_answer
        if not end:
            return whole
        text = whole.text + end
        return Written(text, whole.spans | {last: (whole.spans[last][0], len(text))}, whole.lost)

    def _after_prompt(self, whole: Written) -> Written:
        """Some templates are made for prompts alone: they cut an answer's reasoning, or the system prompt before it."""
        last = len(self._chat.messages) - 1
        before = replace(self._chat, messages=self._chat.messages[:last])
        head = Rendering(self._template, before, generation_prompt=True).written([i for i in whole.spans if i != last])
        start, end = whole.spans[last]
        prompt, answer = head.text, whole.text[start:end]
        lost = [piece for piece in whole.lost if piece.turn == last]
        if any(piece.kind == "reasoning" for piece in lost) and (reasoned := self._reasoned_answer(prompt)):
            answer = reasoned
            lost = [piece for piece, _ in self._places if piece.turn == last and not piece.is_in(answer)]
        if "</think>" not in answer:
            prompt = _OPEN_THINK.sub("", prompt)
        span = len(prompt), len(prompt) + len(answer)
        return Written(prompt + answer + whole.text[end:], head.spans | {last: span}, head.lost + lost)

    def _reasoned_answer(self, prompt: str) -> str | None:
        """The last turn's text with its reasoning, which a stand-in takes past the template."""
        last = len(self._chat.messages) - 1
        reasoning, closing, said = self._chat.messages[last]["content"].lstrip().rpartition("</think>")
        if not closing or reasoning.find("<think>") > 0 or prompt.rstrip().endswith("</think>"):
            return None
        hidden = Rendering(self._template, self._edited(last, THOUGHT + said))
        _, found, rest = hidden.text[slice(*hidden._span(last))].partition(THOUGHT)
        if opened := _OPEN_THINK.search(prompt):
            reasoning = reasoning.removeprefix("<think>").removeprefix(opened[0].removeprefix("<think>"))
        return reasoning + closing + rest if found else None

    def _render(self, chat: Chat) -> str:
        return self._template.render(chat, self._generation_prompt)

    def _edited(self, index: int, content: str) -> Chat:
        messages = list(self._chat.messages)
        messages[index] = messages[index] | {"content": content}
        return replace(self._chat, messages=messages)

    @cached_property
    def _marked(self) -> tuple[MarkedChat, str]:
        marked = MarkedChat(self._chat)
        return marked, self._render(marked.chat)

    @cached_property
    def _places(self) -> list[tuple[Piece, int | None]]:
        marked, text = self._marked
        return marked.places(text)

    def _own(self, index: int) -> list[tuple[Piece, int]]:
        return [(piece, at) for piece, at in self._places if piece.turn == index and at is not None]

    def _next_turn(self, index: int) -> int:
        """Where the marked text first has words of another turn, after those of this one."""
        first = min(at for _, at in self._own(index))
        others = (at for piece, at in self._places if piece.turn != index and at is not None and at > first)
        return min(others, default=len(self._marked[1]))

    def _span(self, index: int) -> TextSpan:
        if not self._own(index):
            raise RowError(_NOT_FOUND)
        start, end = self._start(index), self._end(index)
        if start >= end:
            raise RowError(_NOT_FOUND)
        return start, end

    @cached_property
    def _end_tokens(self) -> tuple[list[int], list[int]]:
        """Where each starts in the marked text, and where the same one ends in the real text."""
        pattern = self._template.marks.end
        marked = [token.start() for token in pattern.finditer(self._marked[1])]
        real = [token.end() for token in pattern.finditer(self.text)]
        if len(marked) != len(real):
            raise RowError(_NOT_FOUND)
        return marked, real

    def _end(self, index: int) -> int:
        """After the first end token that follows the turn's own words, which may quote such tokens."""
        limit = self._next_turn(index)
        marked, real = self._end_tokens
        number = bisect_left(marked, max(at for _, at in self._own(index) if at < limit))
        if number < len(marked) and marked[number] < limit:
            return real[number]
        if index == len(self._chat.messages) - 1 and self._template.marks.missing_after_answer:
            return len(self.text)
        raise RowError(NO_END)

    def _start(self, index: int) -> int:
        try:
            prompt = self._prompt(self._chat, index)
        except RowError:
            prompt = ""
        if prompt and self.text.startswith(prompt):
            return len(prompt)
        if prompt and (start := self._start_after_previous(index)) is not None:
            return start
        # Nothing before this turn renders alone, as when the assistant speaks first.
        marked = self._render(self._edited(index, MARK + self._chat.messages[index]["content"].lstrip()))
        before, found, _ = marked.partition(MARK)
        if not found or not self.text.startswith(before):
            raise RowError(_NOT_FOUND)
        return len(before)

    def _prompt(self, chat: Chat, index: int) -> str:
        return self._template.render(replace(chat, messages=chat.messages[:index]), generation_prompt=True)

    def _start_after_previous(self, index: int) -> int | None:
        """For templates that rewrite history, as Qwen3's drops reasoning: measure from the end instead.

        A mark at the end of the previous message shows what follows it, in the prompt and in the whole.
        """
        marked = self._edited(index - 1, self._chat.messages[index - 1]["content"] + MARK)
        _, found, rest = self._render(marked).rpartition(MARK)
        if not found or not self.text.endswith(rest):
            return None
        header = self._prompt(marked, index).rpartition(MARK)[2]
        if not rest.startswith(header):
            ending = self._template.render(replace(marked, messages=marked.messages[:index])).rpartition(MARK)[2]
            if header.startswith(ending) and not rest.startswith(ending.rstrip()):
                return None  # the previous turn ends in another way when it is the last
            # The prompt opens a think block that this turn lacks. Half a tag in common is chance.
            header = re.sub(r"<[^<>]*\Z", "", header[: shared_length(header, rest)])
        return len(self.text) - len(rest) + len(header)


def losses(written: Written, chat: Chat) -> list[str]:
    """A notice for each kind of text that does not reach the model, with the fix."""
    notes = []
    for piece in written.lost:
        if piece.kind == "late":
            notes.append("the chat template puts a turn's text after its calls' results, where it is not trained")
        elif piece.kind != "reasoning":
            notes.append(f"the chat template leaves out all or part of its {piece.kind}; {_OWN_TEMPLATE}")
        elif piece.turn < len(chat.messages) - 1:
            notes.append("the chat template leaves out the reasoning of earlier turns; to train it, end a row there")
        else:
            fix = f"turn thinking on in `chat_template_kwargs`, or {_OWN_TEMPLATE}"
            notes.append(f"the chat template leaves out the reasoning of its last turn; {fix}")
    if any(tool["function"]["name"] not in written.text for tool in chat.tools or ()):
        notes.append(f"the chat template leaves out a tool; {_OWN_TEMPLATE}")
    return notes
