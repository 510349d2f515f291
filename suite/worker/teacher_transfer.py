"""Moving a teacher's head, once, and its hidden states, every step, to the ranks that train on them."""

from typing import TYPE_CHECKING

from suite.common import heartbeat
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.links import Member, teacher_link
from suite.device.device import Device
from suite.device.pager import Pager
from suite.device.rendezvous import Link
from suite.models.architecture import Shapes
from suite.rpc.messages import Deliver, Load
from suite.weights.stream import buckets

if TYPE_CHECKING:
    from suite.engine.roles import TeacherRole, TrainRole


class TeacherTransfer:
    def __init__(
        self,
        config: Config,
        load: Load,
        device: Device,
        link: Link | None,
        place: Member,
        train: "TrainRole | None",
        teacher: "TeacherRole | None",
    ) -> None:
        self._config, self._device, self._link, self._train, self._teacher = config, device, link, train, teacher
        self._models = {name: run_architecture(config, load.models[name]) for name in config.algorithm.teachers}
        self._dtype = device.dtype(config.model.torch_dtype)
        self._bucket_bytes = config.runtime.weight_bucket_bytes
        self._members = teacher_link(config)
        self._here = self._members.index(place)

    def send_head(self, name: str, pager: Pager) -> None:
        model, pool = self._models[name], self._config.pool(self._config.role_of(name))
        shapes: Shapes = {model.output_name: (model.vocab, model.hidden)}
        if bias := model.logits.bias_name:
            shapes[bias] = (model.vocab,)
        source = self._teacher.models.get(name) if self._teacher else None
        head = self._train.teacher_outputs.heads.get(name) if self._train else None
        pager.need(*([source.weights] if source else []), overwrite=[head.part] if head else [])
        if source:
            stream = source.model.stream(shapes, self._bucket_bytes, everywhere=True)
        else:
            stream = buckets(shapes, self._bucket_bytes, self._dtype, self._device.handle)
        for bucket in stream:
            if self._link and pool.name != "train":
                self._link.broadcast(bucket.data, root=self._members.index((pool.name, 0)))
            for rows in bucket if head else ():
                assert head
                head.pieces.write(*rows)

    def deliver(self, command: Deliver) -> None:
        """All ranks go through the same list, so the earliest transfer left always has both its ends ready."""
        held = self._teacher.teacher_outputs.undelivered.pop(command.batch, {}) if self._teacher else {}
        for transfer in command.transfers:
            if self._here not in (transfer.source, transfer.target):
                continue
            heartbeat.beat()
            if self._here == transfer.source:
                states = held[transfer.place]
            else:
                hidden = self._models[transfer.teacher].hidden
                states = self._device.host_buffer(transfer.tokens * hidden, self._dtype).view(-1, hidden)
            if self._link and transfer.source != transfer.target:
                self._link.pass_on(states.view(-1), transfer.source, transfer.target, self._bucket_bytes)
            if self._here == transfer.target and self._train:
                self._train.teacher_outputs.states[transfer.place] = states
