"""The experts that vLLM chose for each token, which the trainer replays."""

from typing import Any

import numpy as np

from suite.batch.groups import Array
from suite.common.notices import notify
from suite.config.config import Config
from suite.config.routers import replays_routing
from suite.models.architecture import Architecture
from suite.rollout.pending import PendingRequest


def routing_arguments(config: Config, model: Architecture) -> dict[str, Any]:
    """The engine's arguments that make it report them, where it can."""
    if not replays_routing(config, model):
        return {}
    if not _uses_v2_runner():
        notify(
            "vLLM reports its experts only from its V2 model runner, which needs Triton and is not in use here. "
            "So `moe_routing_replay` has no effect: the trainer routes afresh."
        )
        return {}
    return {"enable_return_routed_experts": True}


def _uses_v2_runner() -> bool:
    from vllm import envs
    from vllm.triton_utils import HAS_TRITON

    return HAS_TRITON if envs.VLLM_USE_V2_MODEL_RUNNER is None else envs.VLLM_USE_V2_MODEL_RUNNER


def collect_on_first_rank_only(engine: Any) -> None:
    """In vLLM 0.32 only a replica's first rank collects them, yet every rank's scheduler would insist on them."""
    from vllm.distributed.parallel_state import get_tp_group

    if not get_tp_group().is_first_rank:
        engine.engine_core.engine_core.scheduler.aux_output_connector = None


def first_routed_token(pending: PendingRequest, sample: int) -> int:
    """The samples share their prompt's routing, so only the first asks for it, unless each is returned alone."""
    return 0 if sample == 0 or pending.request.is_turn else len(pending.request.prompt) - 1


def take_routing(pending: PendingRequest, sample: int, output: Any) -> Array | None:
    """A completion's routing, without its last token, which nothing reads. The prompt's goes to `pending`."""
    if output.routed_experts is None:
        return None
    routing = output.routed_experts.astype(np.int16)  # [tokens, layers, top_k], with zeros for dense layers
    of_prompt = len(pending.request.prompt) - first_routed_token(pending, sample)
    begun = pending.drawn[sample]
    if len(routing) != (expected := of_prompt + len(begun.tokens) + len(output.token_ids) - 1):
        problem = f"vLLM reported the experts of {len(routing)} tokens, not {expected}"
        raise RuntimeError(f"{problem}. Set `moe_routing_replay: false`.")
    if of_prompt == len(pending.request.prompt):
        pending.note_prompt_experts(routing[:of_prompt])
    if begun.experts is not None:  # each token keeps the routing of its first pass
        routing[of_prompt : of_prompt + len(begun.experts)] = begun.experts
    return routing[of_prompt:]
