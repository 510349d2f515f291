"""The rules that span several groups of keys."""

from collections.abc import Mapping

from suite.config.config import Config
from suite.config.document import Document, Key
from suite.config.online import GkdSettings, GrpoSettings, RewardedSettings
from suite.config.parallel import SIZES


def check_together(document: Document, config: Config, keys: Mapping[str, Key]) -> Config:
    """Return the config with its notices. `keys` says where each name was written."""
    _check_batch(document, config, keys.get("global_batch_size", ()))
    _check_teacher_layout(document, config)
    algorithm, notices = config.algorithm, list(config.notices)
    if isinstance(algorithm, RewardedSettings):
        _check_rewards(document, config, algorithm, keys)
        if config.sampling and config.sampling.truncates:
            problem = "with `top_p` or `top_k`, samples come from a narrower distribution than the trainer scores"
            if algorithm.rollout_importance_sampling_mode:
                key = keys["rollout_importance_sampling_mode"]
                raise document.error(key, f"{problem}, which `{key[-1]}` cannot correct. Remove one of them.")
            notices.append(f"{problem.capitalize()}.")
    if isinstance(algorithm, GkdSettings) and not algorithm.samples and "rollout" in document.values:
        notices.append("With `lmbda: 0` no sampler starts, so the rollout block's hardware is not used.")
    if isinstance(algorithm, GkdSettings) and algorithm.samples and config.data.loss_scale == "all":
        problem = "`loss_scale: all` leaves a row no prompt for the student to answer"
        raise document.error(keys["loss_scale"], f"{problem}. Remove it, or set `lmbda: 0`.")
    return config.model_copy(update={"notices": tuple(notices)})


def _check_batch(document: Document, config: Config, key: Key) -> None:
    size, per_row = config.batch.global_batch_size, config.algorithm.samples_per_row
    dp, micro = max(config.dp, 1), config.batch.micro_batch_size
    if size % per_row:
        problem = f"counts completions, so it must divide by `num_generations: {per_row}`"
        multiple = per_row
    elif size % (dp * (micro or 1)):
        problem = f"must divide by the {dp} data-parallel ranks" + f" times `micro_batch_size: {micro}`" * bool(micro)
        multiple = dp * (micro or 1)
    else:
        return
    raise document.error(key, f"`global_batch_size: {size}` {problem}. Use a multiple of {multiple}.")


def _check_teacher_layout(document: Document, config: Config) -> None:
    if not config.teacher or config.pool("teacher").name != "train":
        return
    for key in (document.values.get("teacher") or {}).keys() & set(SIZES):
        if (wanted := getattr(config.teacher, key)) != getattr(config.layout, key):
            problem = f"`teacher.{key}: {wanted}` differs from the trainer's, whose processes and layout it shares"
            raise document.error(("teacher", key), f"{problem}. Remove it, or give the teacher `gpus` of its own.")


def _check_rewards(document: Document, config: Config, algorithm: RewardedSettings, keys: Mapping[str, Key]) -> None:
    assert config.rewards
    count, weights = len(config.rewards.reward_funcs) + bool(algorithm.reward_model), config.rewards.reward_weights
    if not count and not algorithm.teachers:
        raise document.error(
            (), f"recipe {config.algorithm.recipe} has no reward. Set `reward_funcs`, or a `reward_model`."
        )
    if count and isinstance(algorithm, GrpoSettings) and algorithm.num_generations < 2:
        problem = "`num_generations: 1` cannot be used: GRPO compares the rewards of 2 or more completions"
        raise document.error(keys["num_generations"], f"{problem}. 8 is usual.")
    if weights is not None and len(weights) != count:
        found = f"{len(weights)} values for {len(config.rewards.reward_funcs)} `reward_funcs`"
        problem = f"`reward_weights` has {found}" + " and the `reward_model`, which comes last" * bool(
            algorithm.reward_model
        )
        raise document.error(keys["reward_weights"], f"{problem}. Give one each.")
