"""Whether a worker's fault is worth another attempt."""

from suite.common.errors import RunError, WorkerFault


class Restarts:
    def __init__(self, most: int) -> None:
        self.count, self._most = 0, most
        self._seen: set[tuple[int, str]] = set()

    def admit(self, fault: WorkerFault, step: int) -> str:
        """Count a restart and announce it, or raise the error that ends the run."""
        if (step, fault.cause) in self._seen:
            advice = fault.advice or "Mend the cause, then run again to resume."
            raise RunError(f"{fault}\nThis happened twice at step {step}, so a restart would only repeat it. {advice}")
        if self.count == self._most:
            limit = f"The run has used its `max_restarts: {self._most}`."
            raise RunError(f"{fault}\n{limit} {fault.advice or 'Run it again to resume.'}")
        if fault.cause:
            self._seen.add((step, fault.cause))
        self.count += 1
        return f"Restart {self.count} of {self._most}, at step {step}: {fault}"
