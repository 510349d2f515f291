"""Scoring completions with a reward model, which the teacher role serves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Array, Branch, Example, Group
from suite.client.models import FrozenModel
from suite.common.errors import RunError
from suite.data.examples import share_prefix, up_to_score
from suite.data.image_processor import ImageProcessor
from suite.data.messages import ChatMessage, as_messages, turn
from suite.data.row_images import ShownImages
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.tokenizer import Tokenizer
from suite.data.tool_text import spell_out_tools
from suite.losses.loss import HeadSpec


@dataclass(frozen=True)
class RewardModel:
    """It reads text through its own tokenizer and template, as the `rm` recipe trains it to."""

    model: FrozenModel
    tokenizer: Tokenizer
    samples: int  # per prompt
    system: str | None
    processor: ImageProcessor | None = None

    def __call__(self, examples: list[Example], answers: Sequence[str | list[ChatMessage]]) -> Array:
        """One entry per completion; those of a prompt follow each other."""
        size = self.samples
        groups = [self._group(examples[at], answers[at : at + size]) for at in range(0, len(examples), size)]
        scores = np.concatenate(self.model.read(groups, HeadSpec("score")))
        for example, score in zip(examples, scores, strict=True):
            if not np.isfinite(score):
                raise RunError(f"`reward_model` scored a completion of the row {example.source} as {score}.")
        return scores

    def _group(self, example: Example, answers: Sequence[str | list[ChatMessage]]) -> Group:
        shown = None
        if self.processor and example.group.images:
            shown = ShownImages.through(self.processor, example.group.images)
        try:
            group = share_prefix([self._conversation(example, answer, shown) for answer in answers])
        except RowError as error:
            raise RunError(f"`reward_model` cannot read the row {example.source}: {error.detail or error}") from None
        return replace(group, images=shown.images) if shown else group

    def _conversation(self, example: Example, answer: str | list[ChatMessage], shown: ShownImages | None) -> Branch:
        messages = as_messages(example.prompt, self.system)
        if shown:
            messages = shown.in_messages(messages)
        if isinstance(answer, str):
            chat = Chat([*messages, turn("assistant", answer)])
        else:  # as plain turns, which every template takes, whatever calls the policy made
            chat = spell_out_tools(Chat([*messages, *answer]))
        if template := self.tokenizer.template:
            ids = self.tokenizer.encode(template.render(template.dialect.adapt(chat, []))).ids
        else:
            ids = self.tokenizer.encode_framed("".join(message["content"] for message in chat.messages))
        tokens = np.array(ids, np.int32)
        return up_to_score(Branch(shown.marked(tokens) if shown else tokens, np.zeros(len(ids), bool)), self.tokenizer)
