"""Users' losses. Each travels to the workers as its function's name, and gets none of the engine's shortcuts."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from msgspec.structs import replace
from torch import Tensor

from suite.batch.groups import Array, Group, branches, scored_tokens
from suite.common.errors import RunError
from suite.losses.loss import HeadSpec, Loss, Outputs, Sums
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets
from suite.methods.hook import Hook, load_hook

MeanOver = Literal["tokens", "sequences", "groups"]


class UserPolicyLoss(ClippedPolicyLoss, frozen=True, kw_only=True):
    """`policy_loss`: the user's function gives the policy term."""

    fusable: ClassVar[bool] = False

    spec: str
    step: int = 0
    args: dict[str, Any]

    @property
    def hook(self) -> Hook:
        return load_hook("policy_loss", self.spec)

    def at(self, step: int) -> Self:
        return replace(self, step=step)

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec(
            temperature=self.temperature, entropy=bool(self.entropy_weight) or self.hook.declares("entropy")
        )

    def has_zero_gradient(self, targets: PolicyTargets[list[Array]], places: range) -> bool:
        return False

    def policy_term(self, outputs: Outputs, targets: PolicyTargets[Tensor]) -> tuple[Tensor, Sums]:
        if not len(outputs.values):  # all its completions are masked
            return outputs.values, {}
        scored = outputs.lengths > 0  # masked completions are left out, so that no length is 0
        losses, sums = _call(
            self,
            outputs,
            old_logprobs=targets.old,
            advantages=targets.advantages,
            sampler_logprobs=targets.sampler,
            reference_logprobs=targets.reference,
            teacher_logprobs=targets.teacher,
            sequence=(scored.cumsum(0) - 1)[outputs.sequence],
            lengths=outputs.lengths[scored] if self.hook.declares("lengths") else None,  # it waits for the device
        )
        if losses.shape != outputs.values.shape:
            problem = f"{self.hook.name} returned the shape {tuple(losses.shape)} for {len(outputs.values)} tokens"
            raise RunError(f"{problem}. Return a loss per token; `per_completion[sequence]` spreads a completion's.")
        return losses, sums


class CustomLoss(Loss, frozen=True, kw_only=True):
    """A recipe's own loss: the sum of what its function returns."""

    targets: ClassVar[Any] = dict
    fusable: ClassVar[bool] = False

    spec: str
    step: int = 0
    args: dict[str, Any]
    mean_over: MeanOver
    temperature: float

    @property
    def hook(self) -> Hook:
        return load_hook("custom_loss", self.spec)

    @property
    def whole_groups(self) -> bool:  # type: ignore[override]
        return self.mean_over == "groups" or self.hook.declares("group")

    def at(self, step: int) -> Self:
        return replace(self, step=step)

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec(temperature=self.temperature, entropy=self.hook.declares("entropy"))

    def denominator(self, groups: list[Group]) -> float:
        counts = {"tokens": scored_tokens(groups), "sequences": len(branches(groups)), "groups": len(groups)}
        return max(counts[self.mean_over], 1)

    def __call__(self, outputs: Outputs, targets: dict[str, Tensor]) -> tuple[Tensor, Sums]:
        places = {"sequence": outputs.sequence, "lengths": outputs.lengths, "group": outputs.group}
        losses, sums = _call(self, outputs, **places | targets)
        return losses.sum(), sums


def spec_of(function: Callable[..., Any]) -> str:
    """The name by which a worker finds the function again."""
    module = inspect.getmodule(function)
    name = getattr(function, "__name__", "")
    if not module or getattr(module, name, None) is not function:
        problem = f"`custom_loss` got {function!r}, which the workers cannot import by its name"
        raise RunError(f"{problem}. Define it at the top level of a file, and pass it values as targets or in `args`.")
    return f"{module.__name__ if module.__package__ else module.__file__}:{name}"


def _call(loss: UserPolicyLoss | CustomLoss, outputs: Outputs, **offered: Tensor | None) -> tuple[Tensor, Sums]:
    logprobs, hook = outputs.values, loss.hook
    sums: Sums = {}

    def log_metric(name: str, value: Any) -> None:
        """One number counts as the mean over these tokens, so that the step's mean is the same in any layout."""
        values = torch.as_tensor(value, device=logprobs.device).detach().float()
        total, size = (values.sum(), values.numel()) if values.dim() else (values * len(logprobs), len(logprobs))
        before = sums.get(f"method/{name}", (0, 0))
        sums[f"method/{name}"] = total + before[0], size + before[1]

    # Copies, since the other terms read these after the user's code may have changed them in place.
    tensors = {"logprobs": logprobs, "entropy": outputs.entropy} | offered
    copies = {name: None if tensor is None else tensor.clone() for name, tensor in tensors.items()}
    losses = hook(**copies, step=loss.step, args=loss.args, log_metric=log_metric)
    if not isinstance(losses, Tensor):
        raise RunError(f"{hook.name} returned {losses!r:.200}. Return a torch tensor.")
    if logprobs.requires_grad and not losses.requires_grad:
        if losses.any():
            problem = f"{hook.name} returned a loss without a gradient, so nothing would be learnt"
            raise RunError(f"{problem}. Compute it from `logprobs` or `entropy`, without `detach`, `item` or NumPy.")
        losses = losses + 0 * logprobs.sum()  # every parameter must still report a gradient
    return losses, sums
