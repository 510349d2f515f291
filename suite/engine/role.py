"""The train role on one worker: the policy, its reference, and which parts each verb needs on the device."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from suite.config.config import Config
from suite.config.sections import PagingSettings
from suite.engine import decoder, optimizer_state
from suite.engine.model import Model
from suite.engine.passes import run_pass
from suite.engine.trainer import Trainer
from suite.models.adapters import choose_adapters
from suite.models.families import read_architecture
from suite.runtime.device import Device
from suite.runtime.kernels import check_kernels
from suite.runtime.messages import Forward, Forwarded, Load, Save
from suite.runtime.pager import Pager, Part
from suite.weights.files import write_weights
from suite.weights.folder import OPTIMIZER


class TrainRole:
    def __init__(
        self,
        config: Config,
        load: Load,
        device: Device,
        pager: Pager,
        paging: PagingSettings,
        timeout: timedelta,
    ) -> None:
        self._config, self._device, self._pager = config, device, pager
        self._dtype = device.dtype(config.model.torch_dtype)
        self._offload_model = bool(paging.offload_model)
        decoder.initialize(config.layout, timeout)
        # The reference comes first, so that it can leave the device before the policy arrives.
        self._reference = self._load_reference(Path(load.reference)) if load.reference else None
        checkpoint = Path(load.checkpoint) if load.checkpoint else None
        self.policy = self._load_policy(Path(load.model), checkpoint)
        self.trainer = Trainer(
            self.policy, config.optimizer, load.steps, config.run.seed, config.model.moe_aux_loss_coeff
        )
        if checkpoint and (checkpoint / OPTIMIZER).exists():
            optimizer_state.load(self.trainer, checkpoint / OPTIMIZER)

        trained, frozen = ([p for p in self.policy.parameters() if p.requires_grad == flag] for flag in (True, False))
        model, optimizer = self._offload_model, bool(paging.offload_optimizer)
        self._trained = pager.add("weights", trained, paged=model)
        self._frozen = pager.add("frozen weights", frozen, paged=model, constant=True)
        self._gradients = pager.add("gradients", self.trainer.gradient_buffers(), paged=model or optimizer, kept=False)
        self._optimizer = (
            pager.add("main weights", self.trainer.main_weights(), paged=optimizer),
            pager.add("optimizer state", self.trainer.moments(), paged=optimizer),
        )
        pager.need()

    def weights(self, everything: bool = True) -> list[Part]:
        return [self._trained, self._frozen] if everything else [self._trained]

    def forward(self, command: Forward[Any]) -> Forwarded:
        self._device.take_peak_memory()
        if command.step is not None:
            result = self._train(command, command.step)
        elif command.model == "reference" and self._reference:
            self._pager.need(self._reference[1])
            result = run_pass(self._reference[0], command)
        else:  # the policy; or the reference, which is then the policy with its adapters off
            self._pager.need(*self.weights())
            self.trainer.settle()
            result = run_pass(self.policy, command)
        result.peak_memory = self._device.take_peak_memory()
        return result

    def save(self, command: Save) -> None:
        policy, folder = self.policy, Path(command.folder)
        self._pager.need(self._trained)
        self.trainer.settle()
        buckets = policy.stream(
            policy.trained_shapes, int(self._config.runtime.weight_bucket_mb * 2**20), everywhere=False
        )
        stream = (rows for bucket in buckets for rows in bucket)
        if dist.get_rank() == 0:
            write_weights(folder, policy.trained_shapes, policy.dtype, stream, adapter=policy.adapters is not None)
        else:
            for _ in stream:
                pass
        if command.optimizer:
            self._pager.need(*self._optimizer)
            optimizer_state.save(self.trainer, folder / OPTIMIZER)
        self._device.synchronize()

    def _train(self, command: Forward[Any], step: int) -> Forwarded:
        self._pager.need(*self.weights(), self._gradients)
        result = self.trainer.backward(command)
        self._pager.need(*self.weights(), self._gradients, *self._optimizer)  # now that the activations are gone
        result.grad_norm, result.lr = self.trainer.update(step)
        if self._offload_model:
            self.trainer.settle()  # before any verb can page the weights out
        return result

    def _load_reference(self, folder: Path) -> tuple[Model, Part]:
        model = Model(read_architecture(folder), "lm", self._config.layout, self._dtype, self._device, frozen=True)
        model.load(folder)
        part = self._pager.add("reference weights", model.parameters(), paged=self._offload_model, constant=True)
        self._pager.need()
        return model, part

    def _load_policy(self, folder: Path, checkpoint: Path | None) -> Model:
        config, architecture = self._config, read_architecture(folder)
        check_kernels(self._device, self._dtype, architecture)
        adapters = choose_adapters(config.lora, architecture)
        model = Model(architecture, config.algorithm.head, config.layout, self._dtype, self._device, adapters)
        if adapters:
            model.load(folder, config.run.seed, adapter_folder=checkpoint)
        else:
            model.load(checkpoint or folder, config.run.seed)
        return model
