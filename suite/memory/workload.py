"""The largest batches that a config allows, in tokens. No row is read, so every sequence counts at its limit."""

from dataclasses import dataclass

from suite.config.config import Config
from suite.models.architecture import Architecture

ASSUMED_PROMPT = 1024  # where no `max_length` bounds the prompts


@dataclass(frozen=True)
class Workload:
    prompt: int  # or the whole sequence, where nothing is sampled
    completion: int
    sequences: int  # per step
    together: int  # the sequences that one microbatch must hold
    shared: bool  # sequences share prefixes
    scored: float  # the share of a microbatch's tokens that the policy's head reads

    @classmethod
    def of(cls, config: Config, policy: Architecture) -> "Workload":
        algorithm, data = config.algorithm, config.data
        completion = config.sampling.max_completion_length if config.sampling else 0
        documents = data.max_positive_samples + data.max_negative_samples
        per_row = {"pair": 2, "reward_pair": 2, "reranker": documents, "generative_reranker": documents}
        per_row["embedding"] = 2 + (7 if data.infonce_hard_negatives is None else data.infonce_hard_negatives)
        count = per_row.get(algorithm.rows, 1)
        together = {"nothing": 1, "pair": 2, "row": count}[algorithm.compares]
        assumed = ASSUMED_PROMPT if completion else max(1, config.batch.max_tokens_per_microbatch // together)
        prompt = data.max_length or min(assumed, policy.max_positions)
        shared = algorithm.samples_per_row > 1 or (count > 1 and algorithm.rows != "embedding")
        scored = 1.0 if algorithm.reads_vocabulary else 0.0
        if algorithm.rows == "prompt":
            scored = 1 - prompt / (prompt + algorithm.samples_per_row * completion)
        return cls(prompt, completion, config.batch.global_batch_size * count, together, shared, scored)

    @property
    def longest(self) -> int:
        return self.prompt + self.completion

    def microbatches(self, config: Config, role: str, training: bool) -> tuple[int, int]:
        """The tokens of the largest microbatch, and how many a data-parallel rank runs."""
        batch, layout = config.batch, config.layout_of(role)
        together, budget = (self.together, None) if training else (1, config.inference_budget(role))
        steps = 1 if training else config.algorithm.steps_per_round
        units = -(-self.sequences * steps // (together * layout.dp(config.pool(role).gpus)))
        seats = min(-(-units // layout.pp), (None if budget else batch.micro_batch_size) or units)
        unit = together * self.longest
        tokens = max(unit, min(budget or batch.max_tokens_per_microbatch, seats * unit))
        return tokens, -(-units * unit // (tokens * layout.pp)) * layout.pp
