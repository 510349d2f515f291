"""Which LoRA adapters a model has, under the names that PEFT gives them."""

import difflib
import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from suite.common.errors import ConfigError
from suite.config.sections import LoraSettings
from suite.models.architecture import SCORE_HEAD, Architecture, Head, Shapes
from suite.models.held import HeldTensor
from suite.models.traced import TracedArchitecture

PEFT_PREFIX = "base_model.model."  # before every name in an adapter file
_EXPERTS_LAYERS = re.compile(r".*experts.*|(gate|up|down|gate_up)_proj|w[123]")


def adapter_names(target: str) -> tuple[str, str]:
    """`target` is a linear layer, or one of the stacked weights of a layer's experts."""
    return f"{target}.lora_A.weight", f"{target}.lora_B.weight"


@dataclass(frozen=True)
class Adapters:
    """Targets and saved tensors go by their names in transformers' model."""

    rank: int
    scale: float
    dropout: float
    linears: dict[str, HeldTensor]  # by module
    experts: dict[str, HeldTensor] = field(default_factory=dict)
    saved: dict[str, HeldTensor] = field(default_factory=dict)  # trained whole, in place
    saved_modules: tuple[str, ...] = ()
    head_module: str = ""  # which a model with a score head lacks
    by_last_word: bool = False  # whether `targets` tells PEFT exactly which layers are meant

    @functools.cached_property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The linear layers, with their output and input sizes."""
        return {module: weight.sizes for module, weight in self.linears.items()}

    @property
    def targets(self) -> list[str]:
        return sorted({module.rpartition(".")[2] for module in self.linears})

    def peft_targets(self, head: Head) -> dict[str, Any]:
        """The fields of adapter_config.json that say what is trained."""
        saved = [module for module in self.saved_modules if head == "lm" or module != self.head_module]
        if head == "score":
            saved.append("score")
        # Given `down_proj` alone, PEFT would adapt the experts and a tower too.
        fields = {
            "target_modules": self.targets if self.by_last_word else list(self.linears),
            "modules_to_save": saved or None,
        }
        if self.experts:
            fields["target_parameters"] = list(self.experts)
        return fields

    def factor_shapes(self) -> Shapes:
        """The factors of stacked experts are stacked too, by rows."""
        shapes: Shapes = {}
        for target, weight in (self.linears | self.experts).items():
            count = weight.shape[0] if target in self.experts else 1
            outputs, inputs = weight.sizes
            down, up = adapter_names(target)
            shapes |= {down: (count * self.rank, inputs), up: (count * outputs, self.rank)}
        return shapes

    def saved_with(self, head: Head) -> dict[str, HeldTensor]:
        if head == "lm":
            return self.saved
        return {name: held for name, held in self.saved.items() if not name.startswith(f"{self.head_module}.")}

    def shapes(self, head: Head = "lm", hidden: int = 0) -> Shapes:
        """Everything that training can change. A score head is new, so it is trained whole."""
        shapes = self.factor_shapes() | {held.stored[0]: held.shape for held in self.saved_with(head).values()}
        return shapes | ({SCORE_HEAD: (1, hidden)} if head == "score" else {})


def choose_adapters(settings: LoraSettings, model: Architecture) -> Adapters | None:
    if not settings.enabled:
        return None
    held = held_of(model)
    saved_modules = _saved_modules(settings.modules_to_save, model)
    saved = _saved_tensors(saved_modules, model)
    # As in PEFT, what is trained whole takes no adapter.
    linears = {path: held[f"{path}.weight"] for path in _linears(settings, model) if f"{path}.weight" not in saved}
    experts = {name: held[name] for name in _experts(settings, model)}
    if not linears and not experts:
        problem = "No layer would have an adapter"
        raise ConfigError(f"{problem}. Name some in `target_modules` that are not in `modules_to_save`.")
    words = {path.rpartition(".")[2] for path in linears}
    namesakes = [name for name in held if _owner(name).rpartition(".")[2] in words]
    return Adapters(
        rank=settings.lora_rank,
        scale=settings.lora_alpha / settings.lora_rank,
        dropout=settings.lora_dropout,
        linears=linears,
        experts=experts,
        saved=saved,
        saved_modules=saved_modules,
        head_module=_owner_of_stored(model.head_name, held),
        by_last_word=not isinstance(model, TracedArchitecture) and len(namesakes) == len(linears),
    )


def held_of(model: Architecture) -> dict[str, HeldTensor]:
    """Of hand-written layers, only what they can adapt."""
    if isinstance(model, TracedArchitecture):
        return model.held
    return {
        f"{module}.weight": HeldTensor("linear", size, (f"{module}.weight",))
        for layer in range(model.layers)
        for module, size in model.projections(layer).items()
    }


def _linears(settings: LoraSettings, model: Architecture) -> list[str]:
    held = held_of(model)
    kinds = {_owner(name): tensor.kind for name, tensor in held.items() if tensor.kind in ("linear", "router")}
    frozen = {path for path in kinds if model.is_frozen(path)}
    key = "target_regex" if settings.target_regex else "target_modules"
    chosen: set[str] = set()
    for name in [settings.target_regex] if settings.target_regex else settings.target_modules:
        if name == "all-linear":
            found = [path for path, kind in kinds.items() if kind == "linear"]
        elif settings.target_regex or not re.fullmatch(r"[\w.-]*", name):
            found = _matching(key, name, kinds)
        else:
            found = _ending_in(name, kinds)
        if not found:
            raise ConfigError(f"`{key}` names {name}, {_why_no_linear(name, model, kinds)}")
        if frozen.issuperset(found):
            problem = f"`{key}` names {name}, but those layers are frozen"
            raise ConfigError(f"{problem}. See `freeze_vit`, `freeze_aligner` and `freeze_llm`.")
        chosen.update(found)
    return [path for path in kinds if path in chosen and path not in frozen]


def _why_no_linear(name: str, model: Architecture, linears: Collection[str]) -> str:
    if model.experts and _EXPERTS_LAYERS.fullmatch(name):
        fix = "Name their weights in `target_parameters`, such as experts.gate_up_proj and experts.down_proj."
        return f"but experts take no adapters as modules. {fix}"
    others = {_owner(each) for each in (*held_of(model), model.embedding_name, model.head_name)}
    if _ending_in(name, others):
        return "which cannot take an adapter. To train it whole, name it in `modules_to_save`."
    return f"which matches no linear layer of the decoder. {_suggestion(name, linears)}"


def _experts(settings: LoraSettings, model: Architecture) -> list[str]:
    if not settings.target_parameters:
        return []
    stacked = [name for name, tensor in held_of(model).items() if tensor.kind == "experts"]
    fix = "Name linear layers in `target_modules`, and routers in `modules_to_save`."
    if not stacked:
        raise ConfigError(f"`target_parameters` is for stacked experts, and this model has none. {fix}")
    if isinstance(model, TracedArchitecture) and not model.verdict.packed:
        problem = "A model that runs one sequence at a time takes no adapters on its experts"
        raise ConfigError(f"{problem}. Remove `target_parameters`.")
    if settings.lora_dropout:
        raise ConfigError("PEFT has no dropout for `target_parameters`. Set `lora_dropout: 0`.")
    chosen: set[str] = set()
    for name in settings.target_parameters:
        if not (found := _ending_in(name, stacked)):
            problem = f"`target_parameters` names {name}, which is no weight of the experts"
            raise ConfigError(f"{problem}. {_suggestion(name, stacked)} {fix}")
        chosen.update(found)
    return [name for name in stacked if name in chosen]


def _saved_modules(names: Collection[str], model: Architecture) -> tuple[str, ...]:
    """By their full names. A head that is tied to the table is trained with it."""
    if not names:
        return ()
    held = held_of(model)
    # Blocks and layers lie within these.
    layers = {module for name, tensor in held.items() if tensor.kind != "outside" for module in _enclosing(name)}
    outside = {_owner(name) for name, tensor in held.items() if tensor.kind == "outside"}
    chosen: set[str] = set()
    for name in names:
        if not (found := _ending_in(name, layers | outside)):
            problem = f"`modules_to_save` names {name}, which is no module with weights"
            raise ConfigError(f"{problem}. {_suggestion(name, {_owner(each) for each in held})}")
        # A name such as `norm` means a frozen tower's modules only if it can mean no others.
        chosen.update([module for module in found if not model.is_frozen(module)] or found)
    table, head = _owner_of_stored(model.embedding_name, held), _owner_of_stored(model.head_name, held)
    if model.tied and table in chosen:
        chosen.add(head)
    elif model.tied and head in chosen:
        problem = f"`modules_to_save` names {head}, whose weight is that of {table} too"
        raise ConfigError(f"{problem}. Name both, and they are trained as one.")
    return tuple(sorted(module for module in chosen if chosen.isdisjoint(_enclosing(module))))


def _saved_tensors(modules: tuple[str, ...], model: Architecture) -> dict[str, HeldTensor]:
    prefixes = tuple(f"{module}." for module in modules)
    saved = {name: tensor for name, tensor in held_of(model).items() if name.startswith(prefixes)}
    for name, tensor in saved.items():
        if tensor.kind == "experts" or len(tensor.stored) > 1:
            problem = f"`modules_to_save` takes in {name}, but stacked weights cannot be trained whole beside adapters"
            raise ConfigError(f"{problem}. Name experts in `target_parameters`, or use `tuner_type: full`.")
        if tensor.stored == (model.head_name,):
            saved[name] = replace(tensor, stored=(model.output_name,))
    return saved


def _ending_in(name: str, paths: Collection[str]) -> list[str]:
    return [path for path in paths if f".{path}".endswith(f".{name}")]


def _matching(key: str, pattern: str, paths: Collection[str]) -> list[str]:
    try:
        return list(filter(re.compile(pattern).fullmatch, paths))
    except re.error as error:
        raise ConfigError(f"`{key}` has {pattern}, which is no regular expression ({error}). Correct it.") from None


def _suggestion(name: str, paths: Collection[str]) -> str:
    if not paths:
        return "Use `tuner_type: full`."
    depth = name.count(".") + 1
    ends = {".".join(path.split(".")[-depth:]) for path in paths}
    if near := difflib.get_close_matches(name, ends, cutoff=0.7):
        return f"Did you mean {' or '.join(near)}?"
    last_words = sorted({path.rpartition(".")[2] for path in paths})
    return f"The names are like {min(paths)}, and end in {', '.join(last_words)}."


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _enclosing(name: str) -> list[str]:
    """The modules that hold this tensor or module, up to its layer."""
    words = name.split(".")
    layer = next((place for place, word in enumerate(words) if word.isdigit()), len(words))
    return [".".join(words[:stop]) for stop in range(layer + 1, len(words))]


def _owner_of_stored(stored: str, held: dict[str, HeldTensor]) -> str:
    return _owner(next((name for name, tensor in held.items() if tensor.stored == (stored,)), stored))
