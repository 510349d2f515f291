"""All of a run's workers: those that live and die with it, and the replicas that may come and go."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec

from suite.checkpoint.run_folder import make_folder
from suite.config.config import Config
from suite.controller.control import Control
from suite.controller.inputs import Inputs
from suite.rpc.channel import Listener
from suite.rpc.fleet import JOINED, Fleet, Surroundings
from suite.rpc.joining import CREDENTIAL, FOLDER, Offer, store_config, write_private
from suite.rpc.launcher import Launcher
from suite.rpc.messages import Load, SendHead
from suite.rpc.startup import Startup
from suite.rpc.workers import Worker, Workers
from suite.telemetry.recorder import Recorder


class Processes:
    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        control: Control,
        say: Callable[[str], None],
        recorder: Recorder | None,
    ) -> None:
        self._config, self._launcher, self._say, self._recorder = config, launcher, say, recorder
        observe = recorder.receive if recorder else lambda *_: None
        around = Surroundings(
            make_folder(config), observe, control.signalled, say, self._report, stopping=lambda: bool(control.reason)
        )
        self._credential = config.run.output_dir / FOLDER / CREDENTIAL
        with contextlib.suppress(OSError):  # a killed controller leaves one, whose address joiners would keep trying
            self._credential.unlink()
        fixed = [pool for pool in config.pools if not config.has_failover(pool)]
        self.workers = Workers(fixed, launcher, around.logs, observe, control.signalled, say)
        roles = {role for pool in config.pools for role in pool.roles}
        models = {"policy": "rollout", "judge": "judge"}
        self.fleets = {name: Fleet(config, role, launcher, around) for name, role in models.items() if role in roles}
        self.workers.further_checks += [fleet.check for fleet in self.fleets.values()]

    def __enter__(self) -> Self:
        """Return at once, so that the controller can read the data while the workers import their libraries."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.workers)
            for fleet in self.fleets.values():
                fleet.start()
                stack.callback(fleet.close)
            self._startup = Startup(self._config, self.workers)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def replicas(self) -> int | None:
        """How many of the policy's are loaded. None for a run that samples nothing."""
        if "policy" not in self.fleets:
            return None
        return len(self.workers.of("rollout")) // self._config.replica_size + len(self.fleets["policy"].replicas)

    def groups(self) -> list[tuple[Workers, str | None]]:
        """Each with the id of its job if it has joined, which is empty outside Slurm."""
        return [(self.workers, None), *(each for fleet in self.fleets.values() for each in list(fleet.started.items()))]

    def stacks(self) -> dict[Worker, str | None]:
        return {worker: stack for each, _ in self.groups() for worker, stack in each.stacks(each.all).items()}

    def join(self) -> bool:
        """Form the groups. Return whether the run is on GPUs."""
        self._on_gpu = self._startup.join()
        self._on_gpu |= any([fleet.found_gpus(self.workers.check) for fleet in self.fleets.values()])  # noqa: C419
        return self._on_gpu

    def load(self, inputs: Inputs, dtype: str, steps: int = 0, checkpoint: Path | None = None) -> Callable[[], None]:
        """Return at once, so that the controller can import torch meanwhile. The result waits for the models."""
        config, workers = self._config, self.workers
        limit = config.runtime.startup_timeout, "startup_timeout"
        command = Load(
            models={name: str(folder) for name, folder in inputs.models.items()},
            vocab=inputs.vocab,
            checkpoint=str(checkpoint) if checkpoint else None,
            steps=steps,
            stop_tokens=inputs.tokenizer.stop_tokens,
            images=inputs.data.has_images or bool(config.sampling and config.sampling.multi_turn),
            judge_stop_tokens=inputs.judge_tokenizer.stop_tokens if inputs.judge_tokenizer else (),
            dtype=dtype,
        )
        await_own = workers.load(command, config.runtime.debug_worker, *limit)
        for fleet in self.fleets.values():
            fleet.load(command, self._on_gpu)
        if "policy" in self.fleets:
            self._admit_joiners(self.fleets["policy"])

        def wait() -> None:
            await_own()
            for fleet in self.fleets.values():
                fleet.await_loaded(workers.check)
            for teacher in config.algorithm.teachers if config.algorithm.needs_teacher_states else ():
                workers.call(workers.on_megatron(), SendHead(teacher), *limit)

        return wait

    def _admit_joiners(self, fleet: Fleet) -> None:
        """Whoever can read the credential may join."""
        refusals: list[None] = []

        def refused() -> None:
            if not refusals:
                refusals.append(None)
                self._report("A joiner without the run's credential was turned away.")

        try:
            store_config(self._config)
            door = Listener(self._launcher.outside_address, Offer, fleet.admit, refused)
            self._stack.callback(door.close)
            write_private(self._credential, msgspec.json.encode(door.access))
            self._stack.callback(self._credential.unlink, missing_ok=True)
        except OSError as error:
            self._say(f"Warning: no further samplers can join this run ({error}).")

    def _report(self, text: str) -> None:
        self._say(f"Note: {text}")
        if self._recorder:
            self._recorder.resize(JOINED, sum(fleet.joined_gpus for fleet in self.fleets.values()))
            self._recorder.event("replica", text.partition("\n")[0])
