"""The requests that a sampler has taken and not yet answered."""

from dataclasses import dataclass, field

from suite.batch.groups import Array
from suite.rpc.messages import Completion, Request, Sampled


@dataclass(eq=False)
class PendingRequest:
    """A request, and what has come of it so far."""

    request: Request
    arrival: int
    temperature: float
    completions: dict[int, Completion] = field(default_factory=dict)
    prompt_experts: Array | None = None


class PendingRequests:
    def __init__(self, temperature: float) -> None:
        """`temperature` is for the requests that name none."""
        self._temperature = temperature
        self.open: dict[int, PendingRequest] = {}  # by arrival
        self._arrivals = 0
        self._done: list[PendingRequest] = []

    def add(self, request: Request) -> PendingRequest:
        if not (len(request.prompt) and request.seeds and request.max_tokens > 0):
            raise ValueError(f"request {request.key} needs a prompt, a seed, and room for at least one token")
        temperature = self._temperature if request.temperature is None else request.temperature
        pending = self.open[self._arrivals] = PendingRequest(request, self._arrivals, temperature)
        self._arrivals += 1
        return pending

    def finish(self, pending: PendingRequest, sample: int, completion: Completion) -> None:
        pending.completions[sample] = completion
        if len(pending.completions) == len(pending.request.seeds):
            self._done.append(self.open.pop(pending.arrival))

    def collect(self) -> list[Sampled]:
        """The requests that have ended since the last call, in the order of their arrival."""
        done, self._done = sorted(self._done, key=lambda pending: pending.arrival), []
        return [
            Sampled(
                pending.request.key, [each for _, each in sorted(pending.completions.items())], pending.prompt_experts
            )
            for pending in done
        ]
