"""The requests that a sampler has taken and not yet answered."""

from dataclasses import dataclass, field

from suite.batch.groups import Array
from suite.rpc.messages import Completion, Request, Sampled


@dataclass(eq=False)
class PendingRequest:
    """A request, and what has come of it so far."""

    request: Request
    temperature: float
    drawn: list[Completion]  # what each sample has when it next starts
    unfinished: set[int]
    unreported: dict[int, Completion] = field(default_factory=dict)
    prompt_experts: Array | None = None  # of the prompt's last tokens: all but those of a kept turn
    has_reported_experts: bool = False

    def note_prompt_experts(self, routing: Array) -> None:
        """Those of the first pass count."""
        if self.prompt_experts is None:
            self.prompt_experts = routing

    def report(self) -> Sampled:
        samples = sorted(self.unreported)
        experts = None if self.has_reported_experts else self.prompt_experts
        self.has_reported_experts = self.prompt_experts is not None
        return Sampled(self.request.key, samples, [self.unreported.pop(sample) for sample in samples], experts)


class PendingRequests:
    def __init__(self, temperature: float) -> None:
        """`temperature` is for the requests that name none."""
        self._temperature = temperature
        self.open: dict[int, PendingRequest] = {}  # by key
        self._ready: dict[int, PendingRequest] = {}

    def add(self, request: Request) -> PendingRequest:
        if not (len(request.prompt) and request.seeds and request.max_tokens > 0) or request.key in self.open:
            raise ValueError(f"request {request.key} needs a prompt, a seed, room for a token, and a key of its own")
        temperature = self._temperature if request.temperature is None else request.temperature
        drawn = list(request.drawn) or [Completion.unstarted()] * len(request.seeds)
        pending = self.open[request.key] = PendingRequest(request, temperature, drawn, set(range(len(drawn))))
        return pending

    def finish(self, pending: PendingRequest, sample: int, completion: Completion) -> None:
        pending.unreported[sample] = completion
        pending.unfinished.remove(sample)
        if not pending.unfinished:
            del self.open[pending.request.key]
        if pending.request.is_turn or not pending.unfinished:
            self._ready[pending.request.key] = pending

    def collect(self) -> list[Sampled]:
        """What has ended since the last call, in the order of the keys."""
        ready, self._ready = self._ready, {}
        return [ready[key].report() for key in sorted(ready)]
