"""The settings that reach into a model's routers, and the models whose routers do not allow them."""

from collections.abc import Iterator

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture


def check_routers(config: Config, policy: Architecture) -> None:
    asked = [
        ("moe_router_dtype", config.model.moe_router_dtype, _float32_problem),
        ("moe_aux_loss_coeff", config.model.moe_aux_loss_coeff, _balance_problem),
    ]
    for key, value, find_problem in asked:
        if value and (model := _hosted_mixture(policy)) and (problem := find_problem(model)):
            raise ConfigError(f"`{key}: {value}` cannot be applied to this model: {problem}. Remove it.")


def router_notices(config: Config, policy: Architecture) -> Iterator[str]:
    if _asks_for_replay(config) and (problem := _replay_problem(config, policy)):
        yield f"`moe_routing_replay` has no effect, and the trainer routes afresh: {problem}."


def replays_routing(config: Config, policy: Architecture) -> bool:
    return policy.experts > 0 and _asks_for_replay(config) and not _replay_problem(config, policy)


def _asks_for_replay(config: Config) -> bool:
    return bool(config.algorithm.samples and config.sampling and config.sampling.moe_routing_replay)


def _replay_problem(config: Config, policy: Architecture) -> str | None:
    if policy.experts and config.vllm and config.uses_vllm and not config.vllm.vllm_enable_prefix_caching:
        return "vLLM reports its experts only with `vllm_enable_prefix_caching`"
    model = _hosted_mixture(policy)
    return _choice_problem(model) if model else None


def _hosted_mixture(model: Architecture) -> TracedArchitecture | None:
    if not isinstance(model, TracedArchitecture):
        return None
    return model if model.experts or any("expert" in name or "router" in name for name in model.weights) else None


def _reach_problem(model: TracedArchitecture) -> str | None:
    if not model.experts:
        return "the model's experts are not on transformers' experts interface"
    return None if model.verdict.packed else "the model runs one sequence at a time, on its own code"


def _choice_problem(model: TracedArchitecture) -> str | None:
    return _reach_problem(model) or (None if model.routers.top_k else "the model's routers do not choose by one top-k")


def _float32_problem(model: TracedArchitecture) -> str | None:
    return _reach_problem(model) or (None if model.routers.has_logits else "its routers have no one linear map")


def _balance_problem(model: TracedArchitecture) -> str | None:
    if problem := _choice_problem(model) or _float32_problem(model):
        return problem
    return None if model.routers.by_softmax else "the loss needs a softmax over the experts, and its routers use none"
