"""The requests that a sampler has taken and not yet answered."""

from dataclasses import dataclass, field

from suite.batch.groups import Array
from suite.rpc.messages import Completion, Request, Sampled


@dataclass(eq=False)
class PendingRequest:
    """A request, and what has come of it so far."""

    request: Request
    arrival: int
    completions: dict[int, Completion] = field(default_factory=dict)
    prompt_experts: Array | None = None


class Orders:
    def __init__(self) -> None:
        self.open: dict[int, PendingRequest] = {}  # by arrival
        self._arrivals = 0
        self._done: list[PendingRequest] = []

    def add(self, request: Request) -> PendingRequest:
        if not (len(request.prompt) and request.seeds and request.max_tokens > 0):
            raise ValueError(f"request {request.key} needs a prompt, a seed, and room for at least one token")
        order = self.open[self._arrivals] = PendingRequest(request, self._arrivals)
        self._arrivals += 1
        return order

    def finish(self, order: PendingRequest, sample: int, completion: Completion) -> None:
        order.completions[sample] = completion
        if len(order.completions) == len(order.request.seeds):
            self._done.append(self.open.pop(order.arrival))

    def collect(self) -> list[Sampled]:
        """The requests that have ended since the last call, in the order of their arrival."""
        done, self._done = sorted(self._done, key=lambda order: order.arrival), []
        return [
            Sampled(order.request.key, [each for _, each in sorted(order.completions.items())], order.prompt_experts)
            for order in done
        ]
