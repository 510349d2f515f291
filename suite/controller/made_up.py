"""Workers and samples that are made up, so that a user's method can be tried without a model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suite.batch.groups import Example, Group, branches
from suite.client.episodes import Episode, Rollout
from suite.client.sampling import Generation, Sampling
from suite.config.config import Config
from suite.losses.loss import HeadSpec, Outputs, Sums
from suite.methods.losses import CustomLoss, UserPolicyLoss
from suite.rpc.messages import Done, Forward, Forwarded, Message, MicrobatchInput
from suite.rpc.workers import Worker, Workers

_EMBEDDING_WIDTH = 8


@dataclasses.dataclass(frozen=True)
class MadeUpSampling(Sampling):
    reward_names: Sequence[str] = ()

    def generate(
        self, authors: list[str], examples: list[Example], version: int, stream: tuple[int, ...]
    ) -> Generation:
        random = np.random.default_rng(stream)

        def episode(length: int) -> Episode:
            logprobs = -random.exponential(size=length).astype(np.float32)
            return Episode(
                np.ones(length, np.int32), np.ones(length, bool), logprobs, np.full(length, version), text="42"
            )

        lengths = random.integers(2, 7, (len(examples), self.config.samples))
        rollouts = [
            Rollout(each, each.group.prefix, list(map(episode, own)))
            for each, own in zip(examples, lengths, strict=True)
        ]
        return Generation(rollouts, {}, rewards=random.random(lengths.shape))

    def score(self, generations: list[Generation], *, steps_done: int, training: bool) -> list[Generation]:
        """Each group has the best reward and the worst."""
        for generation in generations:
            generation.rewards[:, -1], generation.rewards[:, 0] = 0, 1
            generation.by_name = {name: generation.rewards.copy() for name in self.reward_names}
        return generations


class MadeUpWorkers(Workers):
    """None starts. The models' outputs are random, and the losses are computed here."""

    def __init__(self, config: Config) -> None:
        self.all = [Worker(pool, rank) for pool in config.pools for rank in range(pool.gpus)]
        self._config = config
        self.losses: dict[str, bool] = {}  # for each of the user's that was called: whether packing changes it

    def check(self) -> None:
        pass

    def call_each(self, commands: Sequence[tuple[Worker, Message]], phase: str, timeout: float, key: str) -> list[Any]:
        """Every rank answers as its data-parallel replica's first does, which has the microbatches."""
        replies: dict[int, Any] = {}
        for worker, command in commands:
            if self._dp_rank(worker) not in replies:
                replies[self._dp_rank(worker)] = self._forward(command) if isinstance(command, Forward) else Done()
        return [replies[self._dp_rank(worker)] for worker, _ in commands]

    def _dp_rank(self, worker: Worker) -> int:
        return self._config.layout_of(worker.pool.name).dp_rank(worker.rank, worker.pool.gpus)

    def _forward(self, command: Forward[Any]) -> Forwarded:
        reply = Forwarded(grad_norm=1.0)
        for microbatch in command.microbatches:
            columns = _columns(microbatch.groups, command.head_spec)
            if not command.loss:
                reply.outputs.append(_outputs(microbatch.groups, columns, command.head_spec).values.numpy())
                if command.head_spec.entropy:
                    reply.outputs[-1] = columns[:, 1].numpy()
            elif microbatch.groups:
                total, sums = self._loss(command, microbatch, columns.requires_grad_())
                total.backward()
                sums["loss"] = total, 1
                reply.sums = {name: (float(value.detach()), size) for name, (value, size) in sums.items()}
        return reply

    def _loss(self, command: Forward[Any], microbatch: MicrobatchInput, columns: Tensor) -> tuple[Tensor, Sums]:
        loss, groups = command.loss, microbatch.groups
        assert loss

        def of(part: list[Group], tokens: slice, sequences: slice) -> tuple[Tensor, Sums]:
            targets = {
                name: torch.from_numpy(array[tokens if len(array) == len(columns) else sequences])
                for name, array in microbatch.targets.items()
            }
            return loss(_outputs(part, columns[tokens], command.head_spec), loss.targets(**targets))

        total, sums = of(groups, slice(None), slice(None))
        if isinstance(loss, UserPolicyLoss | CustomLoss):
            self.losses.setdefault(loss.hook.name, False)
            if len(groups) > 1:
                sequences, tokens = len(groups[0].branches), sum(_lengths(groups[:1], command.head_spec))
                first = of(groups[:1], slice(tokens), slice(sequences))[0]
                rest = of(groups[1:], slice(tokens, None), slice(sequences, None))[0]
                self.losses[loss.hook.name] |= not torch.isclose(first + rest, total, 1e-3, 1e-4, equal_nan=True)
        return total, sums


def _lengths(groups: list[Group], head_spec: HeadSpec) -> list[int]:
    return [int(branch.scored.sum()) if head_spec.readout == "scored" else 1 for branch in branches(groups)]


def _columns(groups: list[Group], head_spec: HeadSpec) -> Tensor:
    """For each output, the head's: as a rule a log-probability, and an entropy."""
    count = sum(_lengths(groups, head_spec))
    if head_spec.kind == "embedding":
        return torch.nn.functional.normalize(torch.randn(count, _EMBEDDING_WIDTH))
    return torch.rand(count, 2) * torch.tensor([-0.5, 2])


def _outputs(groups: list[Group], columns: Tensor, head_spec: HeadSpec) -> Outputs:
    lengths = torch.tensor(_lengths(groups, head_spec), dtype=torch.int64)
    sizes = torch.tensor([len(group.branches) for group in groups], dtype=torch.int64)
    return Outputs(
        values=columns if head_spec.kind == "embedding" else columns[:, 0],
        entropy=columns[:, 1] if head_spec.entropy else columns[:, 1].detach(),
        lengths=lengths,
        sequence=torch.repeat_interleave(lengths),
        group=torch.repeat_interleave(sizes),
        groups=len(groups),
        logprobs=-columns[:, 1] if head_spec.labels else None,
    )
