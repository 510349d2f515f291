"""From a row to the examples that a recipe trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Branch, Example, Group, RowKind
from suite.config.data import DataSettings
from suite.data.columns import Columns
from suite.data.image_cells import ImageCells
from suite.data.image_files import ImageFinder
from suite.data.image_processor import ImageProcessor
from suite.data.masks import Masker, too_long, unscored
from suite.data.messages import turn
from suite.data.row_images import RowImages
from suite.data.row_notices import RowError
from suite.data.rows import READERS, Chat, Pair, Retrieval
from suite.data.template import shared_length
from suite.data.tokenizer import Tokenizer

# The wording that Qwen3-Reranker was trained on.
RERANKER_TEXT = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
RERANKER_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
RERANKER_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)

_NO_PREFIX = np.zeros(0, np.int32)


@dataclass(frozen=True)
class ExampleMaker:
    """Examples leave `source` empty: the cache must not hold paths."""

    settings: DataSettings
    kind: RowKind
    tokenizer: Tokenizer
    max_length: int
    loss: str | None = None
    tools: list[dict[str, Any]] | None = None  # where prompts open episodes of several turns; it may then be empty
    images: ImageProcessor | str = "it has no vision tower"  # or why the model takes none
    keeps_teacher: bool = False  # the column that names one of several

    def __call__(self, value: Any, finder: ImageFinder | None = None) -> tuple[list[Example], list[str]]:
        """The row's examples, and what the user should know about them. Raises RowError."""
        row = Columns(value, self.settings.columns)
        images = self._row_images(ImageCells.lift(row), finder or ImageFinder(self.settings, Path.cwd()))
        record = READERS[self.kind](row, self.settings)
        makers: dict[RowKind, Callable[[Any, RowImages, list[str]], Example]] = {
            "prompt": self._prompt,
            "chat": self._chat,
            "pair": self._pair,
            "reward_pair": self._pair,
            "verdict": self._verdict,
            "embedding": self._embedding,
        }
        if self.kind == "text":
            examples = self._text(record)
        else:
            example = makers.get(self.kind, self._reranker)(record, images, row.notes)
            examples = [replace(example, group=replace(example.group, images=images.shown))]
        if self.keeps_teacher and (teacher := row.take("teacher")) is not None:
            examples = [replace(each, columns=each.columns | {"teacher": str(teacher)}) for each in examples]
        row.note_unread(goes_to_rewards=self.kind == "prompt")
        return examples, row.notes

    def _row_images(self, cells: ImageCells, finder: ImageFinder) -> RowImages:
        processor = None if isinstance(self.images, str) else self.images
        if cells and not processor:
            raise RowError(f"it has `images`, but `model` takes none: {self.images}; remove them")
        if cells and self.kind == "text":
            raise RowError("it has `images`, which a plain text cannot; use `recipe: sft`")
        return RowImages(cells, finder, processor)

    @cached_property
    def _masker(self) -> Masker:
        default = "last_round" if self.kind in ("pair", "reward_pair", "verdict") else "default"
        scale = self.settings.loss_scale or default
        scale = f"{default}+{scale}" if scale == "ignore_empty_think" else scale
        return Masker(self.tokenizer, self.settings, scale, self.max_length)

    def _prompt(self, row: tuple[Chat, dict[str, Any]], images: RowImages, notes: list[str]) -> Example:
        chat, columns = row
        if self.tools is not None:
            if chat.tools:
                notes.append("its own tools are left out, since only the config's `tools` can be called")
            chat = Chat(chat.messages, self.tools or None)
        chat, shown = images.in_chat(chat)
        (prompt,) = self._fit([shown.in_branch(unscored(self._masker.prompt(chat, notes)))], notes)
        messages = [{key: message[key] for key in message if key != "images"} for message in chat.messages]
        return Example(
            "", Group(prompt.tokens, []), prompt=messages if chat.text is None else chat.text, columns=columns
        )

    def _chat(self, chat: Chat, images: RowImages, notes: list[str]) -> Example:
        return Example("", Group(_NO_PREFIX, self._fit([self._answered(chat, images, notes)], notes)))

    def _answered(self, chat: Chat, images: RowImages, notes: list[str], generated: bool = True) -> Branch:
        chat, shown = images.in_chat(chat)
        return shown.in_branch(self._masker.chat(chat, notes, generated))

    def _text(self, text: str) -> list[Example]:
        """Pieces overlap by one token, since a piece's first token is not scored."""
        whole = self._masker.raw(text, scored_from=0, limited=False).tokens
        if len(whole) < 2 or self.max_length < 2:
            raise RowError("it leaves no token to predict", f"{len(whole)} tokens, max_length {self.max_length}")
        pieces = (whole[at : at + self.max_length] for at in range(0, len(whole) - 1, self.max_length - 1))
        return [Example("", Group(_NO_PREFIX, [Branch(piece, np.arange(len(piece)) > 0)])) for piece in pieces]

    def _pair(self, pair: Pair, images: RowImages, notes: list[str]) -> Example:
        if isinstance(pair.chosen, str) or isinstance(pair.rejected, str):
            if images:
                raise RowError("it has `images` but no prompt to show them in; add `prompt`")
            notes.append("it has no prompt column, so the words that both texts start with are the prompt")
            texts = [str(pair.chosen), str(pair.rejected)]
            shared = texts[0][: shared_length(*texts)]
            start = max(shared.rfind(" "), shared.rfind("\n"), 0)
            sides = [self._masker.raw(text, scored_from=start) for text in texts]
        else:
            # A reward model is given the template's own text once it is trained.
            generated = self.kind != "reward_pair"
            sides = [self._answered(chat, images, notes, generated) for chat in (pair.chosen, pair.rejected)]
        ending = partial(up_to_score, tokenizer=self.tokenizer) if self.kind == "reward_pair" else _to_last_stop
        chosen, rejected = self._fit([ending(side) for side in sides], notes)
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise RowError("its chosen and rejected answers are the same")
        return Example("", share_prefix([chosen, rejected]), [pair.margin])

    def _verdict(self, row: tuple[Chat, bool], images: RowImages, notes: list[str]) -> Example:
        chat, desirable = row
        answer = self._fit([_to_last_stop(self._answered(chat, images, notes))], notes)
        return Example("", share_prefix(answer), [float(desirable)])

    def _embedding(self, row: Retrieval, images: RowImages, notes: list[str]) -> Example:
        row = images.in_retrieval(row)
        _check_label(row.label, self.loss)
        (positive,) = _first(row.positives, 1, "only its first positive is used", notes)
        negatives = row.negatives
        wanted = self.settings.infonce_hard_negatives
        if wanted is not None:
            if len(negatives) < wanted:
                notes.append("it has fewer negatives than `infonce_hard_negatives`, so any it has are repeated")
            negatives = list(islice(cycle(negatives), wanted))
        texts = [(row.instruction or "") + row.query, positive, *negatives]
        branches = self._fit(
            [self._read(self._framed, text, images) for text in texts], notes, len(self.tokenizer.closing)
        )
        return Example("", Group(_NO_PREFIX, branches), [] if row.label is None else [row.label])

    def _reranker(self, row: Retrieval, images: RowImages, notes: list[str]) -> Example:
        row = images.in_retrieval(row)
        most, most_negatives = self.settings.max_positive_samples, self.settings.max_negative_samples
        positives = _first(row.positives, most, "positives beyond `max_positive_samples` are not used", notes)
        negatives = _first(row.negatives, most_negatives, "negatives beyond `max_negative_samples` are not used", notes)
        # A row of one document and a label says itself whether that document is relevant.
        label = 1.0 if row.label is None or row.negatives else row.label
        if label not in (0.0, 1.0):
            raise RowError("its label is not 0 or 1", str(label))
        if self.loss == "listwise_reranker" and not (label and negatives):
            raise RowError("`listwise_reranker` needs a positive and a negative in one row; add one, or go pointwise")
        instruction = row.instruction or RERANKER_INSTRUCTION
        texts = [
            RERANKER_TEXT.format(instruction=instruction, query=row.query, document=document)
            for document in positives + negatives
        ]
        if self.kind == "reranker":
            branches = [up_to_score(self._read(self._framed, text, images), self.tokenizer) for text in texts]
            ending = len(self.tokenizer.closing)
        else:
            branches = [self._read(self._question, text, images) for text in texts]
            ending = self._question_ending
        fitted = self._fit(branches, notes, ending)
        if len(fitted) > 1 and len({branch.tokens.tobytes() for branch in fitted}) == 1:
            raise too_long(self.max_length, "nothing is left to tell its documents apart")
        return Example("", share_prefix(fitted), [label] * len(positives) + [0.0] * len(negatives))

    def _read(self, tokenise: Callable[[str], Branch], text: str, images: RowImages) -> Branch:
        text, shown = images.in_text(text, self.tokenizer.template)
        return shown.in_branch(tokenise(text))

    def _framed(self, text: str) -> Branch:
        self._masker.refuse_huge(text)
        if not (tokens := self.tokenizer.encode_framed(text)):
            raise RowError("one of its texts gives no tokens")
        return unscored(tokens)

    def _question(self, text: str) -> Branch:
        self._masker.refuse_huge(text)
        chat = Chat([turn("system", RERANKER_SYSTEM), turn("user", text)])
        # The next token must be the verdict, not the start of reasoning.
        rendered = self._masker.template.render(chat, generation_prompt=True, enable_thinking=False)
        return unscored(self.tokenizer.locate(rendered).ids)

    @cached_property
    def _question_ending(self) -> int:
        """The number of tokens that follow the document."""
        return shared_length(*(self._question(text).tokens[::-1].tolist() for text in "ab"))

    def _fit(self, branches: list[Branch], notes: list[str], ending: int = 0) -> list[Branch]:
        """Apply `truncation_strategy`. A cut keeps the BOS, and the last `ending` tokens."""
        longest = max(len(branch.tokens) for branch in branches)
        excess = longest - self.max_length
        strategy = self.settings.truncation_strategy
        if excess <= 0:
            return branches
        opening = len(self.tokenizer.opening)
        if strategy == "delete" or opening + ending >= self.max_length:
            raise too_long(self.max_length, f"{longest:,} tokens")
        if strategy == "left":
            # Both sides of a pair lose the same tokens, so that they keep the same prompt.
            cut = [_without(branch, opening, opening + excess) for branch in branches]
        else:
            cut = [_without(b, self.max_length - ending, len(b.tokens) - ending) for b in branches]
        if any(_image_tokens(new) != _image_tokens(old) for old, new in zip(branches, cut, strict=True)):
            reason = f"cutting it to max_length {self.max_length} would cut an image; raise that, or set `max_pixels`"
            raise RowError(reason, f"{longest:,} tokens")
        if any(old.scored.any() and not new.scored.any() for old, new in zip(branches, cut, strict=True)):
            reason = f"cutting it to max_length {self.max_length} leaves no answer to train on; raise that"
            raise RowError(reason, f"{longest:,} tokens")
        notes.append(f"it is cut on the {strategy} to max_length {self.max_length}")
        return cut


def _check_label(label: float | None, loss: str | None) -> None:
    if loss == "infonce" and label is not None and label < 0.5:
        raise RowError("its label says that its document is no positive, which `infonce` needs; try `contrastive`")
    if loss in ("cosine_similarity", "contrastive"):
        lowest = -1 if loss == "cosine_similarity" else 0
        if label is None or not lowest <= label <= 1:
            raise RowError(f"`{loss}` needs a `label` from {lowest} to 1; add or rescale it", str(label))


def _first(texts: list[str], count: int, note: str, notes: list[str]) -> list[str]:
    if len(texts) > count:
        notes.append(note)
    return texts[:count]


def _image_tokens(branch: Branch) -> int:
    """With those on either side, which open and close an image."""
    is_image = np.pad(branch.tokens < 0, 1)
    return int((is_image[:-2] | is_image[1:-1] | is_image[2:]).sum())


def _without(branch: Branch, start: int, end: int) -> Branch:
    gap = slice(start, max(start, end))
    scored = np.delete(branch.scored, gap)
    scored[:1] = False
    return Branch(np.delete(branch.tokens, gap), scored)


def _to_last_stop(branch: Branch) -> Branch:
    return _without(branch, int(np.flatnonzero(branch.scored)[-1]) + 1, len(branch.tokens))


def up_to_score(branch: Branch, tokenizer: Tokenizer) -> Branch:
    """End where transformers' classifiers read the score: at the last token that is not the pad token."""
    real = np.flatnonzero(branch.tokens != tokenizer.classifier_pad_token_id)
    return _without(branch, int(real.max(initial=0)) + 1, len(branch.tokens))


def share_prefix(branches: list[Branch]) -> Group:
    """Move the unscored tokens that all branches start with to the prefix, leaving each at least one."""
    length = min(len(branch.tokens) for branch in branches) - 1
    first = branches[0].tokens
    for branch in branches:
        ends = np.flatnonzero(branch.scored[:length] | (branch.tokens[:length] != first[:length]))
        length = int(ends[0]) if len(ends) else length
    return Group(first[:length], [Branch(b.tokens[length:], b.scored[length:]) for b in branches])
