"""The failures that users see as a message instead of a traceback."""

FULL_DISK = "The disk or the quota is full. Earlier checkpoints are whole: free some space, and run again to resume."


class ConfigError(Exception):
    """The config, the data or the model cannot be used as given. The command exits with status 2."""


class RunError(Exception):
    """The run failed after it had started. The command exits with status 1."""


class WorkerFault(RunError):
    """A worker crashed or hung, which a restart may cure. `cause` is the same for two faults that are one error."""

    def __init__(self, text: str, cause: str | None = None, advice: str = "") -> None:
        super().__init__(text)
        self.cause, self.advice = cause, advice


class NoReplicas(RunError):
    """Nothing is left to sample with. The trainer is well, so the run can save, and go on in another job."""


class Stopped(RunError):
    """The run ended early because it was asked to, and can go on from its last checkpoint."""
