"""Playing episodes to their ends, each at its own pace. Without tools, an environment or an agent, it is one turn."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from suite.batch.groups import Example, Image
from suite.client.chat_model import ChatModel
from suite.client.conversation import Conversation
from suite.client.episodes import Episode, Rollout, episodes
from suite.client.jobs import Job
from suite.common.errors import RunError
from suite.common.metrics import Mean, Metrics
from suite.common.secrets import redact
from suite.config.sampling import SamplingSettings
from suite.data.image_files import ImageFile
from suite.data.messages import ChatMessage, as_messages
from suite.data.row_images import ShownImages
from suite.data.row_notices import RowError
from suite.environments.dialogue import Dialogue
from suite.environments.endpoint import Endpoint
from suite.environments.observations import Content, defused
from suite.environments.toolbox import Environment, EpisodeFailed, Observation, Toolbox
from suite.plugins.process import CallFailed
from suite.rpc.messages import Request

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 5


@dataclass
class FailedEpisodes:
    """Some may fail. A whole step's worth in a row means that the cause will not go away."""

    most_in_a_row: int
    in_a_row: int = 0
    shown: set[str] = field(default_factory=set)

    def note(self, failure: str | None) -> None:
        self.in_a_row = self.in_a_row + 1 if failure else 0
        if not failure:
            return
        if self.in_a_row >= self.most_in_a_row:
            raise RunError(f"{failure}\nThe last {self.in_a_row} episodes have all failed.")
        if (cause := failure.splitlines()[-1]) not in self.shown and len(self.shown) < _FAILURES_SHOWN:
            self.shown.add(cause)
            log.warning("Warning: an episode is left out, and counted in `failed_share`: %s", failure)


@dataclass(frozen=True)
class RolloutConfig:
    """What all episodes are played with."""

    settings: SamplingSettings
    samples: int  # per prompt
    seed: int
    max_length: int  # of a prompt
    system: str | None  # the prompt for rows that have none
    dialogues: dict[str, Dialogue]  # with tools or an environment: by the environment's name, or under the empty one
    toolbox: Toolbox
    endpoint: Endpoint | None
    places: contextlib.AbstractAsyncContextManager[Any]  # each live episode holds one
    failed: FailedEpisodes
    temperature: float | None = None  # in place of the settings'; 0 is greedy


class GroupRunner:
    """One prompt's episodes. Their random numbers follow from `stream`, their index in the batch and the turn."""

    def __init__(
        self,
        config: RolloutConfig,
        model: ChatModel,
        example: Example,
        stream: tuple[int, ...],
        number: int,
        version: int,
    ) -> None:
        self._config, self._settings, self._model, self._example = config, config.settings, model, example
        self._stream, self._version = stream, version
        self._indices = range(number * config.samples, (number + 1) * config.samples)
        # Equal for a prompt's episodes, so that they are comparable.
        self._seed = int(np.random.SeedSequence([config.seed, *stream, number]).generate_state(1)[0])
        self._environment = config.toolbox.toolkit.environment_of(example)
        self._openings: dict[Content, list[int]] = {}
        self._unopened, self._all_open = config.samples, asyncio.Event()

    async def play(self) -> Rollout:
        rollout = Rollout.of(self._example, await asyncio.gather(*map(self._episode, self._indices)))
        tokenizer = self._model.tokenizer
        for episode in (each for each in rollout.episodes if not each.failure):
            parts = np.split(episode.tokens, [start for start, _ in episode.forks])
            spell = tokenizer.spell if self._settings.multi_turn else lambda tokens: tokenizer.decode([tokens])[0]
            texts = [spell(part.tolist()) for part in parts]
            episode.text = texts[0] + "".join(f"\n\n[branch {n}]\n{text}" for n, text in enumerate(texts[1:], 2))
        return rollout

    async def _episode(self, index: int) -> Episode:
        if not self._settings.multi_turn:
            episode = Episode()
            episode.add_observation(self._example.group.prefix)
            await self._sample(episode, index, self._settings.max_completion_length, after=None)
            return episode
        async with self._config.places:
            try:
                episode = await (self._with_agent(index) if self._settings.agent else self._with_tools(index))
            except EpisodeFailed as failure:
                episode = Episode(failure=redact(str(failure)))
        self._config.failed.note(episode.failure)
        return episode

    async def _sample(self, episode: Episode, index: int, room: int, after: Job | None) -> Job:
        request = Request(
            key=0,
            prompt=episode.tokens,
            seeds=[(*self._stream, index, *([episode.turns] if episode.turns else []))],
            max_tokens=room,
            images=(*self._example.group.images, *episode.images),
            temperature=self._config.temperature,
            is_turn=self._settings.multi_turn,
        )
        job = self._model.service.submit(request, self._version, after)
        await job.wait()
        episode.add_action(job)
        return job

    async def _with_agent(self, index: int, alone: bool = False) -> Episode:
        """If a process that several agents share is lost, each plays again in its own. Only the culprit fails."""
        config, example = self._config, self._example
        assert config.endpoint
        conversation = Conversation(
            self._model, self._settings, config.temperature, (*self._stream, index), self._version
        )
        problem = f"the agent {self._settings.agent} failed on the row {example.source}"
        keywords = {"seed": self._seed, **example.columns, "prompt": as_messages(example.prompt, config.system)}
        try:
            with config.endpoint.granted(conversation) as access:
                images = msgspec.to_builtins(example.group.images)
                reward, trace = await config.toolbox.play_agent(keywords | access, images, alone)
        except CallFailed as failure:
            if failure.outcome == "fatal":
                raise RunError(f"{problem}: {failure}") from None
            if failure.was_shared:
                return await self._with_agent(index, alone=True)
            advice = ". If it is slow, raise `agent_timeout`" if failure.outcome == "timeout" else ""
            raise EpisodeFailed(f"{problem}: {failure}{advice}.") from None
        episode = await conversation.episode()
        if trace and not (episode.turns and (conversation.out_of_tokens or conversation.out_of_turns)):
            raise EpisodeFailed(f"{problem}:\n{trace}")
        if not episode.turns:
            raise EpisodeFailed(f"{problem}: it never called the model. Give its client `base_url` and `api_key`.")
        episode.reward = reward
        return episode

    async def _with_tools(self, index: int) -> Episode:
        toolbox, example, episode = self._config.toolbox, self._example, Episode()
        if not self._settings.environment:
            episode.add_observation(example.group.prefix)
            return await self._converse(episode, index, None)
        row = {"seed": self._seed, **example.columns, "prompt": example.prompt}
        try:
            environment, content = await toolbox.reset(self._environment, row, example.source)
        finally:
            await self._open_together()
        try:
            self._open(episode, content)
            await self._converse(episode, index, environment)
            reward, episode.attributes = await toolbox.outcome(environment)
        finally:
            await toolbox.release(environment)
        if reward is not None or environment.kind.has_step:
            episode.reward = (episode.reward or 0.0) + (reward or 0.0)
        return episode

    async def _open_together(self) -> None:
        """So that episodes which open alike have their prompt read once. With a limit, not all may be live."""
        self._unopened -= 1
        if not self._unopened:
            asyncio.get_running_loop().call_soon(self._all_open.set)
        if not self._settings.max_concurrent_episodes:
            await self._all_open.wait()

    def _open(self, episode: Episode, content: Content) -> None:
        if content not in self._openings:
            self._openings[content] = self._opening(content)
        episode.add_observation(self._openings[content])
        episode.images = self._shown(content.images).images
        if content.text and isinstance(self._example.prompt, list):
            episode.prompt = Dialogue.with_observation(self._example.prompt, content.text)

    def _opening(self, observation: Content) -> list[int]:
        example, config = self._example, self._config
        assert isinstance(example.prompt, list)
        if not (observation.text or self._environment):  # one of several environments has tools of its own to show
            return example.group.prefix.tolist()
        text = defused(observation.text) if example.group.images and not observation.images else observation.text
        try:
            shown = self._shown(observation.images, example)
            tokens = config.dialogues[self._environment].opening(example.prompt, text, shown)
        except RowError as error:
            raise RunError(f"the row {example.source} cannot open an episode: {error.reason}. {error.detail}") from None
        if len(tokens) >= (most := config.max_length + self._settings.max_completion_length):
            problem = f"the row {example.source} has {len(tokens)} tokens with the environment's first observation"
            raise RunError(f"{problem}, and a whole episode may have {most}. Raise `max_length`.")
        return tokens

    async def _converse(self, episode: Episode, index: int, environment: Environment | None) -> Episode:
        """An episode always ends with the model's own tokens."""
        longest = min(len(episode.tokens), self._config.max_length) + self._settings.max_completion_length
        job = None
        while True:
            job = await self._sample(episode, index, longest - len(episode.tokens), after=job)
            if not (reply := await self._answer(episode, job.completion.tokens.tolist(), environment)):
                return episode
            episode.failures += reply.failures
            if reply.reward:
                episode.reward = (episode.reward or 0.0) + reply.reward
            if reply.done or episode.truncated:
                return episode
            episode.out_of_turns = episode.turns == self._settings.max_turns
            if episode.out_of_turns:
                return episode
            if not (tokens := self._fitting(reply, room=min(longest, self._model.context) - len(episode.tokens))):
                episode.truncated = True
                return episode
            episode.add_observation(tokens)
            episode.messages += reply.messages
            episode.images += self._shown(reply.images).images

    async def _answer(self, episode: Episode, tokens: list[int], environment: Environment | None) -> Observation | None:
        """A turn's calls go to the tools. Any other turn goes to the environment's `step`, or else ends the episode."""
        toolbox = self._config.toolbox
        message, calls = self._config.dialogues[self._environment].read(tokens, episode.calls)
        episode.messages.append(message)
        if not calls:
            steps = environment and environment.kind.has_step
            return await toolbox.step(environment, message["content"]) if environment and steps else None
        if episode.turns == self._settings.max_turns:
            episode.out_of_turns = True
            return None
        episode.calls += len(calls)
        return await toolbox.call(calls, episode.calls - len(calls), environment)

    def _fitting(self, reply: Observation, room: int) -> list[int] | None:
        """The reply's tokens, if they leave the model room to answer."""
        messages: list[ChatMessage] = reply.messages
        if sum(len(message["content"]) for message in messages) > room * self._model.tokenizer.longest_token:
            return None  # saves tokenising megabytes
        try:
            tokens = self._config.dialogues[self._environment].between(messages, self._shown(reply.images))
        except RowError as error:
            problem = f"the chat template rejects a reply in an episode of the row {self._example.source}"
            raise RunError(f"{problem}: {error.detail or error}") from None
        return tokens if len(tokens) < room else None

    def _shown(self, files: Sequence[ImageFile], row: Example | None = None) -> ShownImages:
        """What a tool or the environment returned, after the row's own images if that is given."""
        processor = self._model.images
        images: list[Image | ImageFile] = list(row.group.images) if row else []
        images += [file.within(self._model.data.max_pixels) for file in files]
        if not images:
            return ShownImages()
        if isinstance(processor, str):
            raise RunError(f"a tool or the environment returned an image, but {processor}. Return text.")
        return ShownImages.through(processor, images)


def episode_metrics(rollouts: list[Rollout], settings: SamplingSettings) -> Metrics:
    """All but `failed_share` are over the episodes that were played."""
    measures: dict[str, Callable[[Episode], float]] = {
        "completion_length": lambda episode: len(episode.logprobs),
        "truncated_share": lambda episode: episode.truncated,
    }
    if settings.multi_turn:
        measures |= {
            "turns": lambda episode: episode.turns,
            "max_turns_share": lambda episode: episode.out_of_turns,
            "tool_calls": lambda episode: episode.calls,
        }
    if settings.agent:
        measures["branches"] = lambda episode: 1 + len(episode.forks)
    elif settings.multi_turn:
        measures |= {
            "tool_errors": lambda episode: episode.failures.total(),
            "tool_timeouts": lambda episode: episode.failures["timeout"],
            "malformed_calls": lambda episode: episode.failures["malformed"],
        }
    played = [episode for episode in episodes(rollouts) if not episode.failure]
    metrics: Metrics = {name: Mean.of(list(map(measure, played))) for name, measure in measures.items()}
    if settings.environment or settings.agent:
        metrics["failed_share"] = Mean.of([bool(episode.failure) for episode in episodes(rollouts)])
    return metrics
