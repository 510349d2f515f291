"""Having the workers load their models."""

from pathlib import Path

from msgspec.structs import replace

from suite.config.config import Config
from suite.controller.inputs import Inputs
from suite.rpc.messages import Load, SendHead
from suite.rpc.workers import Workers


class Loading:
    def __init__(
        self, config: Config, workers: Workers, inputs: Inputs, steps: int = 0, checkpoint: Path | None = None
    ) -> None:
        """Return at once, so that the controller can import torch meanwhile."""
        self._config, self._workers = config, workers
        models = {name: str(folder) for name, folder in inputs.models.items()}
        resumed = str(checkpoint) if checkpoint else None
        images = inputs.data.has_images or inputs.dialogue is not None  # a tool may return one
        command = Load(models, inputs.vocab, resumed, steps, inputs.tokenizer.stop_tokens, images=images)
        self._calls = []
        for worker in workers.all:
            names = [f"{role}-{worker.rank}" for role in worker.pool.roles]
            self._calls.append(workers.send(worker, replace(command, debug=config.runtime.debug_worker in names)))

    def wait(self) -> None:
        workers, limit = self._workers, self._config.runtime.startup_timeout
        workers.wait(self._calls, "start", limit, "startup_timeout")
        if self._config.algorithm.needs_teacher_states:
            workers.call(workers.of("train", "teacher"), SendHead(), limit, "startup_timeout")
