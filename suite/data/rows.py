"""What each kind of recipe reads from a row, whichever form the row has. No tokenizer is involved."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from suite.batch.groups import RowKind
from suite.config.data import DataSettings
from suite.data import columns as names
from suite.data.columns import Columns, as_flag, as_number, as_text, is_blank, structured
from suite.data.messages import REASONING, ChatMessage, as_turns, read_messages, read_tools, turn
from suite.data.row_notices import RowError, brief
from suite.data.unread import leaves


@dataclass(frozen=True)
class Chat:
    messages: list[ChatMessage]
    tools: list[dict[str, Any]] | None = None
    text: str | None = None  # the prompt, where the row gave it as one string
    completes: bool = False  # the row is prompt/completion text, which makes sense without a template

    @property
    def last_round(self) -> int:
        """The index that follows the last user turn."""
        asks = (m["role"] == "user" and "from_tool" not in m for m in self.messages)
        return max((index + 1 for index, ask in enumerate(asks) if ask), default=0)

    def then(self, messages: list[ChatMessage]) -> "Chat":
        return replace(self, messages=self.messages + messages)


@dataclass(frozen=True)
class Pair:
    chosen: Chat | str  # a string is a whole text, prompt included
    rejected: Chat | str
    margin: float


@dataclass(frozen=True)
class Retrieval:
    instruction: str | None
    query: str
    positives: list[str]
    negatives: list[str]
    label: float | None


def _context(row: Columns, settings: DataSettings) -> Chat:
    """The turns that the row gives before any separate answer column. There may be none."""
    system = row.take(*names.SYSTEM)
    tools = read_tools(row.take(*names.TOOLS))
    completes = row.find(*names.QUERY)[:1] == ["prompt"]
    text = None
    if row.find(*names.MESSAGES):
        messages = read_messages(row.take(*row.find(*names.MESSAGES)), row.notes)
    elif (query := _query(row)) is None:
        messages = []
    elif turns := as_turns(query):
        messages = read_messages(turns, row.notes)
    else:
        history = _history(row.take("history"), row.notes)
        messages = [*history, turn("user", as_text(query, "prompt"))]
        text = None if history else messages[-1]["content"]
    own = None if system is None else as_text(system, "system prompt")
    if messages and messages[0]["role"] == "system":
        if own and own.strip() not in messages[0]["content"]:
            row.notes.append("its `system` column is not read, since its messages have a system turn; keep one")
    elif system := own or settings.system:
        messages = [turn("system", system), *messages]
    return Chat(messages, tools, text, completes and text is not None)


def _query(row: Columns) -> Any:
    """Alpaca's `input` and a `context` are joined to the question that they belong to."""
    first = next(iter(row.find(*names.QUERY)), None)
    extra = row.take("input") if first == "instruction" else None
    query = row.take(*names.QUERY)
    if query is None and first == "input":
        query = row.take("input")  # Alpaca with a blank instruction
    if query is None or as_turns(query):
        if extra is not None:
            row.notes.append("its `input` is not read, since its `instruction` is no text; move it there")
        return query
    if extra is None and first != "prompt" and row.find("context") and (lines := _lines(row.peek("context"))):
        row.take("context")
        extra = "\n".join(lines)
    return query if extra is None else f"{as_text(query, 'prompt')}\n{as_text(extra, 'input')}"


def _lines(context: Any) -> list[str] | None:
    """A context is a text, or a list of them, such as a question's choices."""
    items = context if isinstance(context, list) else [context]
    return (
        [as_text(item, "context") for item in items] if all(isinstance(x, str | int | float) for x in items) else None
    )


def _history(value: Any, notes: list[str]) -> list[ChatMessage]:
    rounds = structured(value) or []
    if turns := as_turns(rounds):
        return read_messages(turns, notes)
    if not isinstance(rounds, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in rounds):
        raise RowError("its `history` is not a list of [query, response] pairs", brief(value))
    roles = ("user", "assistant")
    return [turn(roles[i], as_text(text, "history")) for pair in rounds for i, text in enumerate(pair)]


def _answered(context: Chat, answer: Any, notes: list[str]) -> Chat:
    """An answer is text, some turns, or a whole chat that repeats the context."""
    turns = as_turns(answer)
    messages = read_messages(turns, notes) if turns else [turn("assistant", as_text(answer, "answer"))]
    given = [message for message in context.messages if message["role"] != "system"]
    opening = next((message for message in messages if message["role"] != "system"), messages[0])
    if opening["role"] == "user" and (not given or given[-1]["role"] == "user"):
        system = [] if messages[0]["role"] == "system" else context.messages[: len(context.messages) - len(given)]
        whole = "\n".join(message["content"] for message in system + messages)
        if any(message["content"].strip() not in whole for message in given):
            notes.append("its prompt is not read, since its answer is a whole chat with another one; make them agree")
        return Chat(system + messages, context.tools)
    return replace(context.then(messages), completes=context.completes and not turns)


def _refuse_blank_prompt(chat: Chat) -> None:
    if all(is_blank(message["content"]) for message in chat.messages[: chat.last_round]):
        raise RowError("its prompt is empty; fill it in")


def _complete(chat: Chat, row: Columns) -> Chat:
    if not chat.last_round:
        if row.find("text"):
            raise RowError("it has `text` but no prompt; use `recipe: pretrain`, or name one with `columns`")
        raise row.missing("prompt or user turn", names.QUERY)
    _refuse_blank_prompt(chat)
    answers = [message for message in chat.messages if message["role"] == "assistant"]
    if not answers:
        raise row.missing("answer", names.RESPONSE)
    if is_blank(answers[-1]["content"]) and "tool_calls" not in answers[-1]:
        raise RowError("its last assistant turn is empty; fill it in")
    return chat


def read_chat(row: Columns, settings: DataSettings) -> Chat:
    chat = _context(row, settings)
    if chat.text is not None or (chat.messages and chat.messages[-1]["role"] in ("user", "tool")):
        answer = row.take(*names.RESPONSE)
        answer = row.take("chosen") if answer is None else answer
        if answer is not None:
            chat = _answered(chat, answer, row.notes)
    elif not chat.last_round and row.find("chosen") and as_turns(row.peek("chosen")):
        chat = _answered(chat, row.take("chosen"), row.notes)
    *before, last = _complete(chat, row).messages
    if last["role"] == "assistant" and not last.keys() & REASONING and (thought := row.take("reasoning_content")):
        return replace(chat, messages=[*before, last | {"reasoning_content": as_text(thought, "reasoning")}])
    return chat


def read_prompt(row: Columns, settings: DataSettings) -> tuple[Chat, dict[str, Any]]:
    """The prompt, and the columns that rewards get."""
    chat = _context(row, settings)
    if not chat.last_round and row.find("text") and not row.find(*names.MESSAGES):
        text = as_text(row.take("text"), "text")
        chat = replace(chat.then([turn("user", text)]), text=text)
    if not chat.last_round:
        raise row.missing("prompt or user turn", ("prompt",))
    _refuse_blank_prompt(chat)
    columns = row.for_rewards()
    if chat.messages[-1]["role"] == "assistant":
        if columns.setdefault("solution", chat.messages[-1]["content"]) != chat.messages[-1]["content"]:
            row.notes.append("its last assistant turn is not used: a prompt ends before it, and `solution` is given")
        chat = replace(chat, messages=chat.messages[:-1])
    return chat, columns


def read_text(row: Columns, settings: DataSettings) -> str:
    if not row.find(*names.TEXT) and row.find(*names.MESSAGES):
        messages = read_messages(row.take(*names.MESSAGES), row.notes)
        if len(messages) != 1 or is_blank(messages[0]["content"]):
            raise RowError("it is a chat, not a document; use `recipe: sft` with `loss_scale: all`")
        return messages[0]["content"]
    if (text := row.take(*names.TEXT)) is None:
        raise row.missing("text", names.TEXT)
    return as_text(text, "text")


def read_pair(row: Columns, settings: DataSettings) -> Pair:
    context = _context(row, settings)
    margin = as_number(row.take("margin") or 0.0, "margin")
    chosen, rejected = row.take(*names.CHOSEN), row.take(*names.REJECTED)
    if rejected is None:
        raise row.missing("rejected answer", names.REJECTED)
    if chosen is None and context.last_round and context.messages[-1]["role"] == "assistant":
        chosen = context.messages[context.last_round :]
        context = replace(context, messages=context.messages[: context.last_round])
    if chosen is None and (chosen := row.take(*names.RESPONSE)) is None:
        raise row.missing("chosen answer", names.CHOSEN)
    if not context.last_round and not as_turns(chosen):
        texts = as_text(chosen, "chosen answer"), as_text(rejected, "rejected answer")
        if texts[0].split()[:1] != texts[1].split()[:1]:
            raise row.missing("prompt", ("prompt",))
        return Pair(*texts, margin)
    if context.last_round and context.messages[-1]["role"] == "assistant":
        replaced = context.messages[-1]["content"]
        if all(replaced.strip() not in str(text) for _, text in leaves([chosen, rejected])):
            row.notes.append("its messages' last answer is not read, since it has `chosen` and `rejected`; remove it")
        context = replace(context, messages=context.messages[: context.last_round])
    better = _complete(_answered(context, chosen, row.notes), row)
    if not context.last_round:
        context = replace(better, messages=better.messages[: better.last_round])
    return Pair(better, _complete(_answered(context, rejected, row.notes), row), margin)


def read_verdict(row: Columns, settings: DataSettings) -> tuple[Chat, bool]:
    """The chat, and whether its answer is desirable."""
    if (label := row.take(*names.LABEL)) is None:
        raise row.missing("label", names.LABEL)
    return read_chat(row, settings), as_flag(label, "label")


def _documents(value: Any, notes: list[str]) -> list[str]:
    parsed = structured(value)
    if isinstance(value, str) and not (isinstance(parsed, list) and all(isinstance(x, str | list) for x in parsed)):
        return [value]  # text that only looks like JSON, such as "[1]"
    items = parsed if isinstance(parsed, list) and not as_turns(parsed) else [parsed]
    return [_document(item, notes) for item in items if not is_blank(item)]


def _document(item: Any, notes: list[str]) -> str:
    if turns := as_turns(item):
        return "\n".join(message["content"] for message in read_messages(turns, notes))
    return as_text(item, "document")


def read_retrieval(row: Columns, settings: DataSettings) -> Retrieval:
    has_query = row.find(*names.MESSAGES, *names.ANCHOR[:-1])
    instruction = row.take(*names.SYSTEM, *(["instruction"] if has_query else [])) or settings.system
    query = row.take(*names.MESSAGES, *names.ANCHOR)
    if turns := as_turns(query):
        messages = read_messages(turns, row.notes)
        if messages[0]["role"] == "system":
            instruction = messages.pop(0)["content"]
        query = "\n".join(message["content"] for message in messages)
    if is_blank(query):
        raise row.missing("query", names.ANCHOR)
    positives = list(dict.fromkeys(_documents(row.take(*names.POSITIVE), row.notes)))
    if not positives:
        raise row.missing("positive document", ("positive",))
    given = _documents(row.take(*names.NEGATIVE), row.notes) + [
        _document(x, row.notes) for x in row.numbered("negative")
    ]
    negatives = [text for text in given if text not in positives]
    if len(negatives) < len(given):
        row.notes.append("a negative that is also a positive is left out")
    label = row.take("label", "score")
    return Retrieval(
        as_text(instruction, "instruction") if instruction else None,
        as_text(query, "query"),
        positives,
        negatives,
        None if label is None else as_number(label, "label"),
    )


READERS: dict[RowKind, Callable[[Columns, DataSettings], Any]] = {
    "prompt": read_prompt,
    "chat": read_chat,
    "text": read_text,
    "pair": read_pair,
    "reward_pair": read_pair,
    "verdict": read_verdict,
    "embedding": read_retrieval,
    "reranker": read_retrieval,
    "generative_reranker": read_retrieval,
}
