"""Proving, on a shrunken copy of a model's own config, how the model can be trained exactly."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from suite.common.errors import ConfigError
from suite.hosted.build import decoder_layers, language_model, meta_model, read_config
from suite.hosted.compare import Outputs, reference_outputs, sample_groups, sequences, staged_outputs
from suite.hosted.context import UnsupportedBlock
from suite.hosted.cuts import refused_cuts
from suite.hosted.outline import Outline, outline_of
from suite.hosted.repeats import repeat_problem
from suite.hosted.rotary_block import length_limit
from suite.hosted.shrink import shrink, with_layers
from suite.hosted.split_check import with_split_problems
from suite.hosted.stored_names import stored_weights
from suite.models.verdict import LogitTransform, Verdict

_FEWEST_LAYERS = 3
_MOST_PARAMETERS = 50_000_000
_GROUPS = sample_groups()
_TOKENS = [*sequences(_GROUPS)][-1][0]  # the longest


class Refusal(ConfigError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This model cannot be trained exactly: {reason}. docs/families.md lists those that can.")
        self.reason = reason


def check(fields: dict[str, Any]) -> Verdict:
    """For the fields of a config.json. A model that cannot be trained exactly raises a ConfigError.

    The table and the head are looked at in the real model, on meta. The cuts are tried in a narrow copy with all the
    layers. The logits and gradients are compared in the first layers of that copy, as many as show every kind.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        with _refusing("transformers cannot read its config"):
            config = read_config(fields)
        with _refusing("transformers cannot build it, or cannot run it without its layers"):
            real = meta_model(config, torch.float32)
        with _refusing("a shrunken copy of it does not run"):
            narrow = random_model(shrink(config))
            _require_causal(narrow)
        _require_plain_ends(real)
        if missing := _parts(real) - _parts(narrow):
            raise Refusal(f"its shrunken copy has no {min(missing)}")

        with _refusing("a shrunken copy of it does not run"):
            cuts = refused_cuts(narrow, real.outline, _TOKENS)
            untrained = _untrained(narrow, real.outline)
            reference = shallow_copy(narrow)
            expected = reference_outputs(reference, _GROUPS)
            no_recomputation = repeat_problem(reference, _TOKENS)

        verdict = _fastest_exact(reference, expected, real.outline)
        if verdict.packed:
            verdict = with_split_problems(reference, verdict)
        if problem := _pipeline_problem(reference, expected, real.outline, verdict):
            cuts = dict.fromkeys(range(1, len(decoder_layers(real))), f"in stages, {problem}")
        return replace(
            verdict,
            logits=_logit_transform(real),
            refused_cuts=cuts,
            no_recomputation=no_recomputation,
            untrained=tuple(name for name, _ in real.named_parameters() if name in untrained),
            length_limit=length_limit(real),
        )


def random_model(config: Any, seed: int = 0) -> Any:
    """transformers' eager code. Norms, biases and gates are disturbed, since values of exactly 0 and 1 hide faults."""
    with torch.device("meta"):
        if (size := language_model(config, torch.float32).num_parameters()) > _MOST_PARAMETERS:
            raise Refusal(f"its shrunken copy still has {size:,} parameters")
    torch.default_generator.manual_seed(seed)
    model = language_model(config, torch.float32, experts_implementation="eager")
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and (tensor.requires_grad or tensor.dim() == 1):  # a larger buffer may be a mask
            tensor.data += 0.1 * torch.randn_like(tensor)
        if name.endswith("A_log"):  # a recurrent block's decay: a state that is forgotten at once would hide faults
            tensor.data -= 3
    return model


def shallow_copy(model: Any) -> Any:
    """A model of as few of the first layers as show every kind. In a deep one, rounding errors grow."""
    kinds = _layer_kinds(model)
    firsts = sorted(map(kinds.index, set(kinds)))
    # Some kinds are those of a model's last layers, however deep it is, so fewer may do than the last new kind needs.
    counts = {max(_FEWEST_LAYERS, first + 2) for first in firsts} | {2 * first + 2 for first in firsts}
    for count in sorted(count for count in counts if max(_FEWEST_LAYERS, len(firsts)) <= count < len(kinds)):
        with contextlib.suppress(Exception):  # some other field depends on the depth
            config = with_layers(model.config, count, len(kinds))
            with torch.device("meta"):
                shown = _layer_kinds(language_model(config, torch.float32))
            if set(shown) >= set(kinds):
                shallow = random_model(config)
                shallow(input_ids=_TOKENS, use_cache=False)
                return shallow
    return model


def _layer_kinds(model: Any) -> list[str]:
    """Layers of a kind have the same modules, shapes and settings, and the same entries in the config's lists."""
    layers = decoder_layers(model)
    fields = model.config.get_text_config(decoder=True).to_dict()
    lists = [value for name, value in fields.items() if isinstance(value, list) and "token" not in name]
    lists = [each for each in lists if len(each) == len(layers) and each != list(range(len(layers)))]
    kinds = []
    for number, layer in enumerate(layers):
        settings = [
            (type(module), name, value)
            for module in layer.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | str) and not re.fullmatch("layer_?(idx|id|index|num|number)|_is_hf_.*", name)
        ]
        shapes = [parameter.shape for parameter in layer.parameters()]
        kinds.append(repr((settings, shapes, [each[number] for each in lists])))
    return kinds


@contextlib.contextmanager
def _refusing(reason: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise Refusal(f"{reason} ({_described(error)})") from error


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@torch.no_grad()
def _require_causal(model: Any) -> None:
    weights = [parameter.clone() for parameter in model.parameters()]
    kept = _TOKENS.size(1) // 2 + 1  # odd, so within any chunk
    changed = torch.cat([_TOKENS[:, :kept], _TOKENS[:, kept:].roll(1)], dim=1)
    first, second = (model(input_ids=tokens, use_cache=False).logits[0, :kept] for tokens in (_TOKENS, changed))
    if not first.isfinite().all():
        raise Refusal("its shrunken copy gives logits that are not finite")
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise Refusal("it is not causal: a token's logits depend on the tokens after it")
    if not all(map(torch.equal, weights, model.parameters())):
        raise Refusal("its forward pass changes its weights")


def _require_plain_ends(model: Any) -> None:
    """The engine holds the table and the head, and the files hold each weight once."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(table, nn.Embedding) or type(head) is not nn.Linear:
        raise Refusal("it does not begin with one embedding table and end with one linear head")
    if table.weight.shape != head.weight.shape:
        raise Refusal(f"its embedding table is {list(table.weight.shape)}, but its head {list(head.weight.shape)}")
    if model.outline.scale_and_cap is None:
        raise Refusal("it does more to its logits than scale and cap them")
    once = dict(model.named_parameters())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in once and parameter is not table.weight:
            raise Refusal(f"{name} is tied to another weight")


def _parts(model: Any) -> set[str]:
    return {re.sub(r"\.\d+", ".N", name) for name, _ in model.named_parameters(remove_duplicate=False)}


def _logit_transform(model: Any) -> LogitTransform:
    bias = model.get_output_embeddings().bias
    names = [name for name, parameter in model.named_parameters() if parameter is bias]
    scale, softcap = model.outline.scale_and_cap
    return LogitTransform(scale, softcap, stored_weights(model)[names[0]][0].name if names else None)


def _untrained(model: Any, outline: Outline) -> tuple[str, ...]:
    """What no gradient reaches. An expert that no token chose does not count while another one of its layer has one."""

    def siblings(name: str) -> str:
        return re.sub(r"(\.\d+\..*?)\.\d+\.", r"\1.N.", name)

    model(input_ids=_TOKENS, use_cache=False).logits.sum().backward()
    reached = {siblings(name) for name, parameter in model.named_parameters() if parameter.grad is not None}
    names = [name for name, _ in model.named_parameters() if name not in outline.unused]
    return tuple(name for name in names if siblings(name) not in reached)


def _fastest_exact(reference: Any, expected: Outputs, outline: Outline) -> Verdict:
    """The verdict for the reference itself, without a pipeline."""
    scale, softcap = outline_of(reference, decoder_layers(reference)).scale_and_cap or (1.0, None)
    packed = Verdict(logits=LogitTransform(scale, softcap), untrained=_untrained(reference, outline))
    why_not_packed = _problem(reference, expected, packed)
    if why_not_packed is None:
        return packed
    sdpa = replace(packed, attention="sdpa", why_not_packed=why_not_packed)
    if reference._supports_sdpa and not _problem(reference, expected, sdpa):
        return sdpa
    eager = replace(sdpa, attention="eager")
    if problem := _problem(reference, expected, eager):
        raise Refusal(f"even on one sequence at a time, {problem}")
    return eager


def _pipeline_problem(reference: Any, expected: Outputs, outline: Outline, verdict: Verdict) -> str | None:
    """With a first, a middle and a last stage, where the model can be cut so often."""
    refused = refused_cuts(reference, outline, _TOKENS)
    allowed = [cut for cut in range(1, len(decoder_layers(reference))) if cut not in refused]
    return _problem(reference, expected, verdict, sorted({allowed[0], allowed[-1]})) if allowed else None


def _problem(reference: Any, expected: Outputs, verdict: Verdict, cuts: Sequence[int] = ()) -> str | None:
    try:
        return staged_outputs(reference, _GROUPS, verdict, cuts).difference_from(expected)
    except UnsupportedBlock as error:
        return str(error)
    except Exception as error:
        return f"its code fails ({_described(error)})"
