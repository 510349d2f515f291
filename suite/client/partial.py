"""With `partial_rollouts`: each group is sampled, scored and filtered on its own, while the trainer trains."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from suite.batch.groups import Example
from suite.client.draws import Draw, PromptBatch, Replacer, scored
from suite.client.pipeline import Pipeline
from suite.client.sampling import Sampling
from suite.client.window import Window
from suite.common.phases import phase


@dataclass
class PartialRollouts:
    sampling: Sampling
    pipeline: Pipeline
    window: Window[Draw]
    replacer: Replacer | None
    _unscored: collections.deque[Draw] = field(default_factory=collections.deque)

    def draws(self, examples: Iterator[Example], steps: Iterator[int], version: Callable[[], int]) -> Iterator[Draw]:
        """A batch for each of `steps`. Before each, the trainer's weights go out, and further groups start."""
        numbered = enumerate(examples)
        for step in steps:
            self.sampling.publish(version())
            for number, example in itertools.islice(numbered, self.window.free):
                self.window.add(
                    self.sampling.loop.start(self._group(PromptBatch([example], step, version(), part=(number,))))
                )
            with phase("wait"):
                groups = self.window.take(self.sampling.check)
            if not groups:
                return
            yield Draw.joined(PromptBatch([each.batch.examples[0] for each in groups], step, version()), groups)

    async def _group(self, batch: PromptBatch) -> Draw:
        draw = Draw(batch, await self.sampling.play(["policy"], batch.examples, batch.version, batch.stream_of(0)))
        if self.sampling.reward_functions:
            self._unscored.append(draw)
            await asyncio.wrap_future(self.pipeline.in_scoring_thread(self._score_all))
        if replacer := self.replacer:
            draw = await asyncio.wrap_future(self.pipeline.in_own_thread(lambda: replacer(draw)))
        return draw

    def _score_all(self) -> None:
        """All that have finished since the last call, since a reward is made for batches."""
        draws = []
        with contextlib.suppress(IndexError):
            while True:
                draws.append(self._unscored.popleft())
        if draws:
            newest = max((draw.batch for draw in draws), key=lambda batch: batch.step)
            generations = scored(self.sampling, newest, [draw.generation for draw in draws])
            for draw, generation in zip(draws, generations, strict=True):
                draw.generation = generation
