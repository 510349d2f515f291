"""Moving the teacher's head, once, and its hidden states, every step, to the ranks that train on them.

On the link, the teacher's ranks come first, and the train pool's follow unless they are the same processes.
"""

from typing import TYPE_CHECKING

import torch

from suite.common import heartbeat
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.device.device import Device
from suite.device.pager import Pager
from suite.device.rendezvous import Link
from suite.models.architecture import Shapes
from suite.rpc.messages import Deliver, Load
from suite.weights.stream import buckets

if TYPE_CHECKING:
    from suite.engine.roles import TeacherRole, TrainRole


def first_train_rank(config: Config) -> int:
    teachers = config.pool("teacher")
    return 0 if teachers.name == "train" else teachers.gpus


class TeacherTransfer:
    def __init__(
        self,
        config: Config,
        load: Load,
        device: Device,
        link: Link | None,
        train: "TrainRole | None",
        teacher: "TeacherRole | None",
    ) -> None:
        self._device, self._link, self._train, self._teacher = device, link, train, teacher
        self._model = run_architecture(config, load.models["teacher"])
        self._dtype = device.dtype(config.model.torch_dtype)
        self._bucket_bytes = config.runtime.weight_bucket_bytes
        self._first_train_rank = first_train_rank(config)

    def send_head(self, pager: Pager) -> None:
        shapes: Shapes = {self._model.output_name: (self._model.vocab, self._model.hidden)}
        if bias := self._model.logits.bias_name:
            shapes[bias] = (self._model.vocab,)
        source = self._teacher.models["teacher"] if self._teacher else None
        read = [source.weights] if source else []
        pager.need(*read, overwrite=self._train.teacher_outputs.parts if self._train else [])
        if source:
            stream = source.model.stream(shapes, self._bucket_bytes, everywhere=True)
        else:
            stream = buckets(shapes, self._bucket_bytes, self._dtype, self._device.handle)
        for bucket in stream:
            if self._link and self._first_train_rank:
                self._link.start(bucket.data)
                self._link.finish()
            if self._train:
                for rows in bucket:
                    self._train.teacher_outputs.pieces.write(*rows)

    def deliver(self, command: Deliver, rank: int) -> None:
        """All ranks go through the same list, so the earliest transfer left always has both its ends ready."""
        here = self._link.rank if self._link else rank
        held = self._teacher.teacher_outputs.undelivered.pop(command.batch, {}) if self._teacher else {}
        for transfer in command.transfers:
            heartbeat.beat()
            target = self._first_train_rank + transfer.target
            if here == transfer.source and self._teacher:
                states = torch.cat([held[place] for place in transfer.places])
            else:
                tokens = sum(transfer.sizes) if here == target else 0
                states = torch.empty(tokens, self._model.hidden, dtype=self._dtype, device="cpu")
            if self._link and here in (transfer.source, target) and transfer.source != target:
                self._link.pass_on(states.view(-1), transfer.source, target, self._bucket_bytes)
            if here == target and self._train:
                self._train.teacher_outputs.states |= zip(transfer.places, states.split(transfer.sizes), strict=True)
