"""The rules that span several groups of keys."""

from collections.abc import Mapping

from suite.config.config import Config
from suite.config.document import Document, Key
from suite.config.layouts import SIZES
from suite.config.placement import ROLES, block_of


def check_together(document: Document, config: Config, keys: Mapping[str, Key]) -> Config:
    """Return the config with its notices. `keys` says where each name was written."""
    if not config.inference:
        _check_training(document, config, keys)
    _check_teacher_layouts(document, config)
    _check_samplers(document, config)
    notices = list(config.notices)
    if config.algorithm.rewarded:
        _check_rewards(document, config, keys)
        notices += [] if config.inference else _check_truncation(document, config, keys)
    if (k := config.pass_ks[-1]) > config.validation_samples:
        key = keys.get("eval_pass_k") or keys["metric_for_best_model"]
        problem = f"pass@{k} needs {k} completions of each validation prompt, and there are {config.validation_samples}"
        raise document.error(key, f"{problem}. Raise `eval_num_generations`.")
    _check_turns(document, config, keys)
    conflict = config.algorithm.conflict(config.data, config.sampling, config.reward_count)
    if conflict and config.has_trainer:
        raise document.error(keys[conflict.key], conflict.message)
    notices += config.algorithm.notices(blocks=document.values.keys() & set(ROLES))
    return config.model_copy(update={"notices": tuple(notices)})


def _check_training(document: Document, config: Config, keys: Mapping[str, Key]) -> None:
    if not config.data.dataset:
        raise document.error(keys["dataset"], "`dataset` is empty. Name at least one file, folder or hub data set.")
    _check_batch(document, config, keys.get("global_batch_size", ()))
    if config.max_lag:
        _check_lag(document, config, keys["max_lag"])
    if config.sampling and config.sampling.partial_rollouts:
        _check_partial(document, config, keys["partial_rollouts"])
    if config.algorithm.reference_sync:
        _check_reference_sync(document, config, keys["sync_ref_model"])


def _check_batch(document: Document, config: Config, key: Key) -> None:
    size = config.batch.global_batch_size
    per_row = config.algorithm.samples_per_row
    dp = max(config.dp, 1)
    micro = config.batch.micro_batch_size
    if size % per_row:
        problem = f"counts completions, so it must divide by `num_generations: {per_row}`"
        multiple = per_row
    elif size % (dp * (micro or 1)):
        problem = f"must divide by the {dp} data-parallel ranks"
        if micro:
            problem += f" times `micro_batch_size: {micro}`"
        multiple = dp * (micro or 1)
    else:
        return
    raise document.error(key, f"`global_batch_size: {size}` {problem}. Use a multiple of {multiple}.")


def _check_truncation(document: Document, config: Config, keys: Mapping[str, Key]) -> list[str]:
    """Return notices."""
    if not (config.sampling and config.sampling.truncates):
        return []
    problem = "with `top_p` or `top_k`, samples come from a narrower distribution than the trainer scores"
    if config.correction:
        key = keys["rollout_importance_sampling_mode"]
        raise document.error(key, f"{problem}, which `{key[-1]}` cannot correct. Remove one of them.")
    notices = [f"{problem.capitalize()}."]
    if config.max_lag or config.uses_vllm:
        notices.append("The loss is therefore not corrected for the sampler's log-probabilities.")
    return notices


def _check_lag(document: Document, config: Config, key: Key) -> None:
    algorithm = config.algorithm
    trainer = config.pool("train").roles
    if "rollout" in trainer:
        problem = "needs the sampler to work while the trainer does, but they share a pool"
        fix = "Give the rollout block `gpus` of its own, outside train's colocate group"
    elif not config.batches_ahead:
        steps = algorithm.steps_per_batch
        cause = f"`steps_per_generation: {algorithm.steps_per_round}`"
        if algorithm.rounds_per_batch > 1:
            cause += f" with `num_iterations: {algorithm.rounds_per_batch}`"
        problem = f"leaves nothing to overlap, since {cause} alone lags by up to {steps - 1}"
        fix = f"Set it to {2 * steps - 1} or more"
    elif config.teachers_in(config.pools[0]) and algorithm.teacher_samples:
        problem = "needs the teacher to sample for `seq_kd` while the trainer trains, but they share a pool"
        fix = "Give the teacher `gpus` of its own"
    elif algorithm.samples and config.paging.sleep_level == 2 and len(config.pool("rollout").roles) > 1:
        problem = "needs the sampler to keep its weights through the teacher's pass, but `sleep_level: 2` drops them"
        fix = "Set `sleep_level: 1`"
    else:
        return
    raise document.error(key, f"`max_lag: {config.max_lag}` {problem}. {fix}, or remove `max_lag`.")


def _check_partial(document: Document, config: Config, key: Key) -> None:
    if not config.max_lag:
        problem = "lets an episode outlast its weights, which needs a lag. Set `max_lag` to 1 or more"
    elif config.teacher_pool_samples:
        problem = "keeps the samplers busy, so a teacher cannot take turns with them. Give it other GPUs"
    elif "curriculum" in config.method_code:
        problem = "fills a step with whichever groups are done, so a `curriculum` cannot choose its rows. Remove that"
    else:
        return
    raise document.error(key, f"`partial_rollouts` {problem}, or remove the key.")


def _check_reference_sync(document: Document, config: Config, key: Key) -> None:
    if not config.algorithm.uses_reference:
        problem = "has no reference to move, since the loss uses none. Give the KL penalty a weight"
    elif config.lora.enabled:
        problem = "mixes whole weights, and the reference has no adapters. Train with `tuner_type: full`"
    else:
        return
    raise document.error(key, f"`sync_ref_model` {problem}, or remove the key.")


def _check_turns(document: Document, config: Config, keys: Mapping[str, Key]) -> None:
    sampling = config.sampling
    if not sampling:
        return
    if not sampling.multi_turn and (sampling.max_turns or 1) > 1:
        problem = f"`max_turns: {sampling.max_turns}` needs something that answers the model"
        raise document.error(keys["max_turns"], f"{problem}. Set `tools`, `environment` or `agent`, or remove it.")
    if sampling.agent and (sampling.tools or sampling.environment):
        problem = "an `agent` runs its own tools and environment, so `tools` and `environment` would go unused"
        raise document.error(keys["agent"], f"{problem}. Remove them.")
    if sampling.tools and sampling.max_turns == 1:
        problem = "`max_turns: 1` ends an episode before any tool can answer"
        raise document.error(keys["max_turns"], f"{problem}. Set it to 2 or more.")
    names = [spec.rpartition(":")[2] for spec in sampling.tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise document.error(keys["tools"], f"`tools` has two named {twice[0]}, and calls go by name. Rename one.")


def _check_teacher_layouts(document: Document, config: Config) -> None:
    for role in filter(config.teacher_settings, (role for pool in config.pools for role in pool.roles)):
        block, whose = block_of(role), "the trainer's" if config.pool(role).name == "train" else "the first teacher's"
        for key in (document.get(*block) or {}).keys() & set(SIZES):
            if (wanted := getattr(config.teacher_settings(role), key)) != getattr(config.layout_of(role), key):
                problem = (
                    f"`{'.'.join(block)}.{key}: {wanted}` differs from {whose}, whose processes and layout it shares"
                )
                raise document.error((*block, key), f"{problem}. Remove it, or give the teacher `gpus` of its own.")


def _check_samplers(document: Document, config: Config) -> None:
    for pool in config.pools:
        if len(models := [name for name, own in config.samplers_in(pool).items() if own.uses_vllm]) > 1:
            problem = f"{' and '.join(models)} would each run vLLM in the same processes, which hold one engine"
            raise document.error(block_of(pool.roles[-1]), f"{problem}. Give them different GPUs.")


def _check_rewards(document: Document, config: Config, keys: Mapping[str, Key]) -> None:
    assert config.rewards and config.sampling
    if not (config.reward_count or config.algorithm.teachers or config.inference):
        problem = f"recipe {config.algorithm.recipe} has no reward"
        raise document.error((), f"{problem}. Set `reward_funcs`, or a `reward_model`.")
    if "judge" in config.rewards.reward_funcs and not config.judge:
        raise document.error(keys["reward_funcs"], "the reward `judge` needs a model. Add `judge: {model: NAME}`.")
    weights = config.rewards.reward_weights
    if weights is not None and len(weights) != config.reward_count:
        found = f"{len(weights)} values for {len(config.rewards.reward_funcs)} `reward_funcs`"
        if config.sampling.environment or config.sampling.agent:
            found += ", then the `agent`" if config.sampling.agent else ", then the `environment`"
        if "reward" in config.algorithm.teachers:
            found += " and the `reward_model`, which comes last"
        raise document.error(keys["reward_weights"], f"`reward_weights` has {found}. Give one each.")
