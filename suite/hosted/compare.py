"""Stages on a packed row, against transformers' eager code on one sequence at a time: the logits and every gradient."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from suite.batch.groups import Branch, Group, Image
from suite.batch.microbatch import lay_out
from suite.device.device import Device
from suite.hosted.build import allocate, decoder_layers, meta_model
from suite.hosted.image_encoder import ImageEncoder
from suite.hosted.packed import PackedContext
from suite.hosted.pixels import Inputs
from suite.hosted.shrink import ORDINARY_TOKENS
from suite.hosted.stage import Stage
from suite.hosted.stored_names import pieces_of
from suite.models.verdict import LogitTransform, Verdict
from suite.weights.pieces import Pieces

CPU = Device(torch.device("cpu"), gpu=False)
# Rounding gives about a hundredth of these, and a fault about a thousand times as much.
_LOGITS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-3


@dataclass(frozen=True)
class Outputs:
    logits: Tensor  # before each scored token
    gradients: dict[str, Tensor]  # of the summed cross-entropy

    def difference_from(self, expected: "Outputs") -> str | None:
        gap = float((self.logits - expected.logits).abs().max() / expected.logits.abs().max())
        if not gap < _LOGITS_TOLERANCE:
            return "its logits differ from transformers'"
        floor = 1e-3 * max(float(gradient.abs().max()) for gradient in expected.gradients.values())
        for name in sorted(expected.gradients.keys() | self.gradients.keys()):
            ours, theirs = (each.gradients.get(name, torch.zeros(())) for each in (self, expected))
            if not (ours - theirs).abs().max() < _GRADIENT_TOLERANCE * max(float(theirs.abs().max()), floor):
                return f"the gradient of {name} differs from transformers'"
        return None


def sample_groups(seed: int = 0) -> list[Group]:
    """A lone sequence, and two prompts with a common start and their branches: a tree of depth 3."""
    random = np.random.default_rng(seed)

    def draw(size: int) -> Any:
        return random.integers(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, size, dtype=np.int32)

    def branches(*sizes: int) -> list[Branch]:
        return [Branch(draw(size), np.ones(size, bool)) for size in sizes]

    stem = draw(17)
    return [
        Group(draw(3), branches(9)),
        Group(np.concatenate([stem, draw(2)]), branches(2, 11)),
        Group(np.concatenate([stem, draw(7)]), branches(5, 8)),
    ]


def sequences(groups: Sequence[Group]) -> Iterator[tuple[Tensor, int]]:
    """Each one's [1, tokens], and the length of its prefix."""
    for group in groups:
        for branch in group.branches:
            yield torch.from_numpy(np.concatenate([group.prefix, branch.tokens])).long()[None], len(group.prefix)


def reference_outputs(reference: Any, groups: Sequence[Group]) -> Outputs:
    logits = [reference(input_ids=ids, use_cache=False).logits[0, start - 1 : -1] for ids, start in sequences(groups)]
    return outputs_of(torch.cat(logits), groups, dict(reference.named_parameters()))


def staged_outputs(
    reference: Any,
    groups: Sequence[Group],
    verdict: Verdict,
    cuts: Sequence[int] = (),
    load: Callable[[Image], Inputs] | None = None,
    two_way: bool = False,
) -> Outputs:
    """As the engine computes them, with the table and the head outside the stages."""
    bounds = itertools.pairwise([0, *cuts, len(decoder_layers(reference))])
    stages = [loaded_stage(reference, range(*each), verdict) for each in bounds]
    batch = lay_out([group.within_sharing_limit(verdict.sharing_limit) for group in groups], share_prefixes=True)
    context = PackedContext(batch, CPU, two_way=two_way)
    features = (
        ImageEncoder(stages[0].model, load, CPU).features(batch.images, range(len(batch.tokens))) if load else None
    )
    table, head = reference.get_input_embeddings(), reference.get_output_embeddings()

    hidden = F.embedding(context.tokens, table.weight)
    for stage in stages:
        hidden = stage(context, hidden, features)
    logits = _transformed(F.linear(hidden[0, batch.reads], head.weight, head.bias), verdict.logits)

    outside = {table.weight, *head.parameters()}
    parameters = {name: parameter for name, parameter in reference.named_parameters() if parameter in outside}
    for stage in stages:
        parameters |= dict(stage.model.named_parameters())
    return outputs_of(logits, groups, parameters)


def loaded_stage(reference: Any, own: range, verdict: Verdict) -> Stage:
    """The reference's weights reach it as they would through files."""
    stage = Stage(meta_model(reference.config, torch.float32), own, CPU.handle, verdict)
    allocate(stage, CPU.handle)
    files = reference.state_dict()  # a weight that the files hold in another form keeps its own name
    files |= revert_weight_conversion(reference, reference.state_dict())
    for name, tensor in stage.weights().items():
        pieces = Pieces(pieces_of(tensor, stage.stored[name]))
        for stored in stage.stored[name]:
            pieces.write(stored.name, 0, files[stored.name].reshape(stored.shape[0] if stored.shape else 1, -1))
    return stage


def _transformed(logits: Tensor, transform: LogitTransform) -> Tensor:
    logits = logits * transform.scale
    return transform.softcap * torch.tanh(logits / transform.softcap) if transform.softcap else logits


def outputs_of(logits: Tensor, groups: Sequence[Group], parameters: dict[str, Tensor]) -> Outputs:
    labels = torch.cat([ids[0, start:] for ids, start in sequences(groups)])
    loss = F.cross_entropy(logits, labels, reduction="sum")
    trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    gradients = zip(trained, torch.autograd.grad(loss, list(trained.values()), allow_unused=True), strict=True)
    return Outputs(logits.detach(), {name: gradient for name, gradient in gradients if gradient is not None})
