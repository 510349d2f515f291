"""Which LoRA adapters a model has, under the names that PEFT gives them."""

from dataclasses import dataclass

from suite.common.errors import ConfigError
from suite.config.sections import LoraSettings
from suite.models.architecture import SCORE_HEAD, Architecture, Head, Shapes

PEFT_PREFIX = "base_model.model."  # before every name in an adapter file


def adapter_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


@dataclass(frozen=True)
class Adapters:
    rank: int
    scale: float
    dropout: float
    modules: dict[str, tuple[int, int]]  # with their output and input sizes

    def shapes(self, head: Head = "lm", hidden: int = 0) -> Shapes:
        """Everything that training can change. A score head is new, so it is trained whole."""
        shapes: Shapes = {}
        for module, (outputs, inputs) in self.modules.items():
            down, up = adapter_names(module)
            shapes |= {down: (self.rank, inputs), up: (outputs, self.rank)}
        return shapes | ({SCORE_HEAD: (1, hidden)} if head == "score" else {})

    @property
    def targets(self) -> list[str]:
        return sorted({module.rpartition(".")[2] for module in self.modules})


def choose_adapters(settings: LoraSettings, model: Architecture) -> Adapters | None:
    if not settings.enabled:
        return None
    wanted = set(settings.target_modules)
    modules = {
        module: size
        for layer in range(model.layers)
        for module, size in model.projections(layer).items()
        if wanted & {"all-linear", module.rpartition(".")[2]}
    }
    adapters = Adapters(settings.lora_rank, settings.lora_alpha / settings.lora_rank, settings.lora_dropout, modules)
    if missing := sorted(wanted - {"all-linear", *adapters.targets}):
        problem = f"`target_modules` names {', '.join(missing)}, but experts take no adapters"
        raise ConfigError(f"{problem}. Name attention projections only, or use `tuner_type: full`.")
    return adapters
