"""A probe that puts all of a run's ranks on the first GPU. NCCL refuses that, so their groups are gloo's.

gloo has no send, receive or coalesced gather for CUDA tensors, so every operation here goes through copies in host
memory. The kernels and the layout's arithmetic are the real ones; NCCL, and the overlap of traffic with work, are not.
"""

import torch
import torch.distributed as dist

from suite.device import device
from tests.support.collectives import METHODS, tensors_in


def install(folder):
    if device.visible_gpus():
        select = device.Device.select
        device.visible_gpus = lambda: 64
        device.Device.select = staticmethod(lambda gpu_index: select(0))
        device.Device.backend = "gloo"
    for kind in METHODS:
        if kind != "barrier":
            setattr(dist.ProcessGroup, kind, _through_host(kind, getattr(dist.ProcessGroup, kind)))


def _through_host(kind, original):
    def method(group, *arguments, **keywords):
        copies = _on_host(arguments)
        outputs = [] if kind == "send" else list(zip(tensors_in(arguments[0]), tensors_in(copies[0]), strict=True))
        transfer = _Transfer(original(group, *copies, **keywords), outputs)
        if kind not in ("send", "recv"):  # a batch's sends and receives must all be posted before any is awaited
            transfer.wait()
        return transfer

    return method


def _on_host(value):
    if torch.is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, list | tuple):
        return [_on_host(each) for each in value]
    return value


class _Transfer:
    """In place of the operation's Work."""

    def __init__(self, work, outputs):
        self._work, self._outputs = work, outputs

    def wait(self):
        if self._work is not None:
            self._work.wait()
        for tensor, copy in self._outputs:
            tensor.data.copy_(copy)  # as NCCL would, unseen by autograd
        self._work, self._outputs = None, []
        return True
