"""Playing a batch of episodes to their ends. Without tools or an environment, each has one turn."""

import itertools
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from suite.batch.groups import Example, Image
from suite.client.replicas import Replicas
from suite.client.rollouts import Episode, Rollout, episodes
from suite.common.errors import RunError
from suite.common.metrics import Mean, Metrics
from suite.common.phases import phase
from suite.config.sections import SamplingSettings
from suite.data.image_files import ImageFile
from suite.data.image_processor import ImageProcessor
from suite.data.row_images import ShownImages
from suite.data.row_notices import RowError
from suite.data.template import shared_length
from suite.data.tokenizer import Tokenizer
from suite.environments.dialogue import Dialogue
from suite.environments.observations import Content, defused
from suite.environments.toolbox import Observation, Toolbox
from suite.rpc.messages import Request, Sampled

_PATIENCE_SECONDS = 0.05  # how long idle samplers wait for further replies, to start on them together


@dataclass(frozen=True)
class RolloutConfig:
    """What all batches are played with."""

    settings: SamplingSettings
    samples: int  # per prompt
    seed: int
    max_length: int  # of a prompt
    context: int  # the longest sequence that the samplers take
    tokenizer: Tokenizer
    dialogue: Dialogue | None
    toolbox: Toolbox
    check: Callable[[], None]  # raises if the run has failed or ended
    images: ImageProcessor | str = "`model` takes none"  # or why an episode can show none
    max_pixels: int | None = None
    temperature: float | None = None  # in place of the settings'; 0 is greedy


class EpisodeRunner:
    """Episodes go by their index in the batch, which with `stream` and the turn gives their random numbers."""

    def __init__(
        self, config: RolloutConfig, replicas: Replicas, examples: list[Example], stream: tuple[int, ...]
    ) -> None:
        self._config = config
        self._settings = config.settings
        self._replicas = replicas
        self._stream = stream
        self._rollouts = [Rollout(e, e.group.prefix, [Episode() for _ in range(config.samples)]) for e in examples]
        self._episodes = episodes(self._rollouts)
        self._budgets = [config.settings.max_completion_length] * len(self._episodes)  # how long each may grow
        self._environments: dict[int, int] = {}
        self._awaited: dict[Future[Observation], int] = {}

    def run(self, version: int) -> tuple[list[Rollout], Metrics]:
        replicas, config = self._replicas, self._config
        replicas.begin(version)
        with phase("generate"):
            if self._settings.environment:
                self._reset()
            self._submit_openings()
            while replicas.busy or self._awaited:
                config.check()
                for sampled in replicas.advance(more_to_come=self._settings.multi_turn) if replicas.busy else ():
                    self._take(sampled)
                if self._awaited and not replicas.busy:
                    with phase("tool"):
                        futures.wait(self._awaited, _PATIENCE_SECONDS)
                for reply in list(filter(Future.done, self._awaited)):
                    self._answer(self._awaited.pop(reply), reply.result())
            if self._environments:
                self._finish([config.toolbox.release(number) for number in self._environments.values()])
            for episode in self._episodes:
                tokens = episode.tokens.tolist()
                episode.text = (
                    config.tokenizer.spell(tokens) if config.dialogue else config.tokenizer.decode([tokens])[0]
                )
        return self._rollouts, self._metrics()

    def _rollout(self, index: int) -> Rollout:
        return self._rollouts[index // self._config.samples]

    def _reset(self) -> None:
        """Start an environment for each episode. Those of one prompt get the same seed, to be comparable."""
        config = self._config
        started = []
        for index in range(len(self._episodes)):
            example = self._rollout(index).example
            seed = np.random.SeedSequence([config.seed, *self._stream, index // config.samples]).generate_state(1)[0]
            row = {"seed": int(seed), **example.columns, "prompt": example.prompt}
            self._environments[index], observation = config.toolbox.reset(row, example.source)
            started.append(observation)
        observations = self._finish(started)
        for first, rollout in zip(itertools.count(0, config.samples), self._rollouts):
            seen = observations[first : first + config.samples]
            openings = {content: self._opening(rollout.example, content) for content in set(seen)}
            shared = min(shared_length(openings[seen[0]], opening) for opening in openings.values())
            rollout.prefix = np.array(openings[seen[0]][:shared], np.int32)
            for index, content in enumerate(seen, first):
                episode = self._episodes[index]
                episode.add_observation(openings[content][shared:])
                episode.images = self._shown(content.images).images
                if content.text and isinstance(rollout.example.prompt, list):
                    episode.prompt = Dialogue.with_observation(rollout.example.prompt, content.text)
                self._budgets[index] += min(len(openings[content]), config.max_length) - shared

    def _opening(self, example: Example, observation: Content) -> list[int]:
        assert self._config.dialogue and isinstance(example.prompt, list)
        if not observation.text:
            return example.group.prefix.tolist()
        text = defused(observation.text) if example.group.images and not observation.images else observation.text
        try:
            tokens = self._config.dialogue.opening(example.prompt, text, self._shown(observation.images, example))
        except RowError as error:
            raise RunError(f"the row {example.source} cannot open an episode: {error.reason}. {error.detail}") from None
        if len(tokens) >= (most := self._config.max_length + self._settings.max_completion_length):
            problem = f"the row {example.source} has {len(tokens)} tokens with the environment's first observation"
            raise RunError(f"{problem}, and a whole episode may have {most}. Raise `max_length`.")
        return tokens

    def _shown(self, files: Sequence[ImageFile], row: Example | None = None) -> ShownImages:
        """What a tool or the environment returned, after the row's own images if that is given."""
        processor = self._config.images
        images: list[Image | ImageFile] = list(row.group.images) if row else []
        images += [file.within(self._config.max_pixels) for file in files]
        if not images:
            return ShownImages()
        if isinstance(processor, str):
            raise RunError(f"a tool or the environment returned an image, but {processor}. Return text.")
        return ShownImages.through(processor, images)

    def _submit_openings(self) -> None:
        """Episodes that start alike stay together, to be prefilled once, unless replicas would be left idle."""
        parts = max(1, len(self._replicas) // len(self._rollouts))
        for _, alike in itertools.groupby(
            range(len(self._episodes)), lambda index: (self._rollout(index), self._episodes[index].tokens.tobytes())
        ):
            for indices in np.array_split(list(alike), parts):
                if len(indices):
                    self._submit(int(indices[0]), [(*self._stream, int(index)) for index in indices])

    def _submit(self, index: int, seeds: list[tuple[int, ...]]) -> None:
        rollout, tokens = self._rollout(index), self._episodes[index].tokens
        history = np.concatenate([rollout.prefix, tokens])
        room = self._budgets[index] - len(tokens)
        self._replicas.submit(Request(index, history, seeds, room, rollout.images, self._config.temperature))

    def _take(self, sampled: Sampled) -> None:
        rollout, routing = self._rollout(sampled.key), sampled.prompt_experts
        if routing is not None and rollout.prefix_experts is None:
            rollout.prefix_experts = routing[: len(rollout.prefix)]
        for index, completion in enumerate(sampled.completions, sampled.key):
            self._episodes[index].add_action(completion, None if routing is None else routing[len(rollout.prefix) :])
            if self._config.dialogue and (reply := self._ask(index, self._config.dialogue, completion.tokens.tolist())):
                self._awaited[reply] = index

    def _ask(self, index: int, dialogue: Dialogue, tokens: list[int]) -> Future[Observation] | None:
        """A turn's calls go to the tools. Any other turn goes to the environment, or else ends the episode."""
        episode, toolbox = self._episodes[index], self._config.toolbox
        message, calls = dialogue.read(tokens, episode.calls)
        episode.messages.append(message)
        if not calls:
            number, source = self._environments.get(index), self._rollout(index).example.source
            return None if number is None else toolbox.step(number, message["content"], source)
        if episode.turns == self._settings.max_turns:
            episode.out_of_turns = True
            return None
        episode.calls += len(calls)
        return toolbox.call(calls, episode.calls - len(calls))

    def _answer(self, index: int, reply: Observation) -> None:
        """Ask for the next turn, if there is one. An episode always ends with the model's own tokens."""
        episode = self._episodes[index]
        episode.failures += reply.failures
        episode.reward += reply.reward
        if reply.done or episode.truncated:
            return
        if episode.turns == self._settings.max_turns:
            episode.out_of_turns = True
        elif tokens := self._fitting(index, reply):
            episode.add_observation(tokens)
            episode.messages += reply.messages
            episode.images += self._shown(reply.images).images
            self._submit(index, [(*self._stream, index, episode.turns)])
        else:
            episode.truncated = True

    def _fitting(self, index: int, reply: Observation) -> list[int] | None:
        """The reply's tokens, if they leave the model room to answer."""
        assert self._config.dialogue
        most = min(self._budgets[index], self._config.context - len(self._rollout(index).prefix))
        room = most - len(self._episodes[index].tokens)
        if sum(len(message["content"]) for message in reply.messages) > room * self._config.tokenizer.longest_token:
            return None  # saves tokenising megabytes
        try:
            tokens = self._config.dialogue.between(reply.messages, self._shown(reply.images))
        except RowError as error:
            source = self._rollout(index).example.source
            raise RunError(
                f"the chat template rejects a reply in an episode of the row {source}: {error.detail or error}"
            ) from None
        return tokens if len(tokens) < room else None

    @phase("tool")
    def _finish(self, calls: list[Future[Any]]) -> list[Any]:
        while futures.wait(calls, 0.1).not_done:
            self._config.check()
            for call in filter(Future.done, calls):
                call.result()
        return [call.result() for call in calls]

    def _metrics(self) -> Metrics:
        measures: dict[str, Callable[[Episode], float]] = {
            "completion_length": lambda episode: len(episode.logprobs),
            "truncated_share": lambda episode: episode.truncated,
        }
        if self._settings.multi_turn:
            measures |= {
                "turns": lambda episode: episode.turns,
                "max_turns_share": lambda episode: episode.out_of_turns,
                "tool_calls": lambda episode: episode.calls,
                "tool_errors": lambda episode: episode.failures.total(),
                "tool_timeouts": lambda episode: episode.failures["timeout"],
                "malformed_calls": lambda episode: episode.failures["malformed"],
            }
        return {name: Mean.of(list(map(measure, self._episodes))) for name, measure in measures.items()}
