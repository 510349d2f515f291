"""AdamW with its state and its arithmetic on the host, for `optimizer_cpu_offload`.

Megatron's HybridDeviceOptimizer also keeps every gradient there, each pinned in a buffer of a power of two. Here the
gradients and the new weights pass through two small buffers, and torch's fused kernel does the same step.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from suite.common import heartbeat
from suite.config.sections import OptimizerSettings
from suite.device.device import Device

STRETCH_ELEMENTS = 1 << 24


class _Stretch(NamedTuple):
    """Elements that are updated at once."""

    group: dict[str, Any]
    shard: Tensor
    elements: slice


class _Lane(NamedTuple):
    """Its buffer takes a stretch's gradient to the host, and then the new weights back."""

    buffer: Tensor
    stream: Any


class HostAdamW:
    """It stands in for the torch optimizer inside Megatron's, whose groups hold views of the weights on the device."""

    def __init__(self, groups: list[dict[str, Any]], settings: OptimizerSettings, device: Device) -> None:
        self.param_groups = groups
        self._settings = settings
        self._device = device
        self.grad_scale = torch.ones(())  # these two mean what they do to torch's fused AdamW
        self.found_inf = torch.zeros(())
        self.mains: dict[Tensor, Tensor] = {}  # in float32, by shard
        self.state: dict[Tensor, dict[str, Tensor]] = {}  # by main weight
        for group in groups:
            for shard in group["params"]:
                main = self.mains[shard] = shard.detach().to("cpu", copy=True).float()
                zeros = main.new_zeros
                self.state[main] = {"step": zeros(()), "exp_avg": zeros(len(main)), "exp_avg_sq": zeros(len(main))}
        self._length = min(STRETCH_ELEMENTS, max(map(len, self.mains), default=1))
        self._lanes = [_Lane(device.host_buffer(self._length, torch.float32), device.new_stream()) for _ in range(2)]

    def step(self) -> None:
        """One lane's copies run while the host computes in the other."""
        if self.found_inf.item():
            return
        scale = self.grad_scale.cpu()
        stretches = list(self._stretches())
        for stretch, lane in zip(stretches, self._lanes, strict=False):
            self._fetch(stretch, lane)
        for number, stretch in enumerate(stretches):
            heartbeat.beat()
            lane = self._lanes[number % 2]
            self._device.wait_for(lane.stream)
            self._send(self._update(stretch, lane, scale), stretch, lane)
            if number + 2 < len(stretches):
                self._fetch(stretches[number + 2], lane)
        for state in self.state.values():
            state["step"] += 1

    def _stretches(self) -> Iterator[_Stretch]:
        for group in self.param_groups:
            for shard in group["params"]:
                for start in range(0, len(shard), self._length):
                    yield _Stretch(group, shard, slice(start, start + self._length))

    def _fetch(self, stretch: _Stretch, lane: _Lane) -> None:
        gradient = stretch.shard.decoupled_grad[stretch.elements]  # type: ignore[attr-defined]
        with self._device.on_stream(lane.stream):
            lane.buffer[: len(gradient)].copy_(gradient, non_blocking=True)

    def _update(self, stretch: _Stretch, lane: _Lane, scale: Tensor) -> Tensor:
        """Return the stretch's new main weights."""
        main = self.mains[stretch.shard]
        state, weights = self.state[main], main[stretch.elements]
        adamw(
            params=[weights],
            grads=[lane.buffer[: len(weights)]],
            exp_avgs=[state["exp_avg"][stretch.elements]],
            exp_avg_sqs=[state["exp_avg_sq"][stretch.elements]],
            max_exp_avg_sqs=[],
            state_steps=[state["step"].clone()],  # it adds one, and the shard may have further stretches
            fused=True,
            grad_scale=scale,
            amsgrad=False,
            beta1=self._settings.adam_beta1,
            beta2=self._settings.adam_beta2,
            lr=stretch.group["lr"],
            weight_decay=stretch.group["weight_decay"],
            eps=self._settings.adam_eps,
            maximize=False,
        )
        return weights

    def _send(self, weights: Tensor, stretch: _Stretch, lane: _Lane) -> None:
        rounded = lane.buffer.view(stretch.shard.dtype)[: len(weights)].copy_(weights)
        with self._device.on_stream(lane.stream):
            stretch.shard.detach()[stretch.elements].copy_(rounded, non_blocking=True)
