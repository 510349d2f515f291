"""The checks that need files beyond the config: quick ones, made before anything starts or queues."""

import filecmp
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

from suite.checkpoint.earlier_runs import with_stand_ins
from suite.common.errors import ConfigError
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.document import read_document
from suite.config.experiment import model_key
from suite.config.inference import Inference
from suite.config.layouts import check_layout, nodes_for
from suite.config.load import from_document
from suite.config.placement import Pool, shared_variables
from suite.config.routers import check_routers, router_notices
from suite.config.sampler_notices import sampler_notices
from suite.config.site import find_site, lay_under
from suite.config.vllm import check_vllm, check_vllm_settings, vllm_notices
from suite.data.check import check_sources
from suite.models.architecture import Architecture
from suite.models.hub import config_folder
from suite.models.traced import TracedArchitecture
from suite.plugins.loading import check_spec
from suite.rewards.functions import check_reward
from suite.weights.adapters import choose_adapters
from suite.weights.folder import check_saved_class

# Those of `slurm.env` that must hold from the start, so that the caches filled here are the ones that a job reads.
_FETCHING = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_ENDPOINT", "HF_TOKEN", "HETSUITE_CACHE")


def load_checked(
    path: Path, overrides: Sequence[str], site: str | None = None, inference: Inference | None = None
) -> tuple[Config, dict[str, Architecture]]:
    document = read_document(path, overrides)
    if profile := find_site(site):
        lay_under(document, profile)
    config = with_stand_ins(from_document(document, inference))
    os.environ.update({name: value for name, value in shared_variables(config.pools).items() if name in _FETCHING})
    try:
        models = _preflight(config)
    except ConfigError as error:
        raise ConfigError(f"{config.name}: {error}") from None
    notices = [*config.notices, *vllm_notices(config), *router_notices(config, models["policy"])]
    notices += _model_notices(config, models)
    notices += sampler_notices(config, models)
    longest = (config.data.max_length or 1) + (config.sampling.max_completion_length if config.sampling else 0)
    if longest > (limit := models["policy"].max_positions):
        notices += [f"`max_length` and `max_completion_length` allow sequences beyond the model's {limit} positions."]
    return config.model_copy(update={"notices": tuple(notices)}), models


def _model_notices(config: Config, models: dict[str, Architecture]) -> list[str]:
    verdicts = {
        config.models[name]: model.verdict for name, model in models.items() if isinstance(model, TracedArchitecture)
    }
    return [f"{source}: {verdict.notice}" for source, verdict in verdicts.items() if verdict.notice]


def _preflight(config: Config) -> dict[str, Architecture]:
    """Return the architecture of each of the run's models."""
    check_sources(config.data, config.algorithm.rows)
    for spec in config.rewards.reward_funcs if config.rewards else ():
        check_reward(spec)
    if config.sampling and config.sampling.multi_turn:
        from suite.environments.toolkit import check_tools  # slow to import

        check_tools(config.sampling)
    check_vllm_settings(config)
    for pool in config.pools:
        if layout := config.pool_layout(pool):
            layout = layout if pool.name == "train" else layout.for_another(has_experts=False)  # as far as is known
            check_layout(layout, None, pool.gpus, _gpus_per_node(pool))
    for key, spec in config.method_code.items():
        check_spec(key, spec, "class" if key == "curriculum" else "function")
    folders = {name: config_folder(source) for name, source in config.models.items()}
    models = {name: run_architecture(config, folder) for name, folder in folders.items()}
    for name, model in models.items():
        if name != "judge" and (config.has_trainer or name != "policy"):
            _check_model(config, name, model)
        if name in (*config.algorithm.distilled, "reference", "judge") and model.classifier:
            problem = f"`{model_key(name)}: {config.models[name]}` is a classifier, not a language model"
            raise ConfigError(f"{problem}. If it is a reward model, name it in `reward_model`.")
        if name not in ("reward", "judge"):
            check_same_tokenizer(folders["policy"], folders[name], name)
    _check_frozen_parts(config, models["policy"])
    check_saved_class(models["policy"], config.algorithm.head)
    adapters = choose_adapters(config.lora, models["policy"])
    check_vllm(config, models["policy"], adapters.linears if adapters else ())
    for name, own in (each for pool in config.pools for each in config.samplers_in(pool).items()):
        if name != "policy":
            _check_frozen_sampler(own, name, models[name])
    check_routers(config, models["policy"])
    _check_vocabularies(config, models)
    if config.algorithm.reference_sync and models["reference"].shapes("lm") != models["policy"].shapes("lm"):
        raise ConfigError("`sync_ref_model` mixes weights, so `ref_model` must have the shapes of `model`. Remove one.")
    return models


def _check_frozen_sampler(config: Config, name: str, model: Architecture) -> None:
    try:
        check_vllm(config, model, ())
    except ConfigError as error:
        problem = str(error) if name == "judge" else str(error).replace("vllm_tensor", "seq_kd_tensor")
        raise ConfigError(f"for `{model_key(name)}`, {problem}") from None


def check_images(config: Config, models: dict[str, Architecture]) -> None:
    """For a run that shows its models images."""
    for name, model in models.items():
        if not model.tower and name != "judge":
            problem = f"the rows have images, but `{model_key(name)}: {config.models[name]}` takes none"
            raise ConfigError(f"{config.name}: {problem}: {model.why_no_images}. Choose a model that does.")


def _check_frozen_parts(config: Config, model: Architecture) -> None:
    frozen = config.model.frozen_parts
    if "llm" in frozen and not model.tower:
        raise ConfigError(f"`freeze_llm` leaves nothing to train, since {model.why_no_images}. Remove it.")
    if len(frozen) == 3 and config.algorithm.head != "score":
        raise ConfigError("`freeze_llm` leaves nothing to train. Set `freeze_vit` or `freeze_aligner` to false.")


def _check_vocabularies(config: Config, models: dict[str, Architecture]) -> None:
    if "reference" in models and models["reference"].vocab != models["policy"].vocab:
        sizes = f"`ref_model` has {models['reference'].vocab} tokens and `model` has {models['policy'].vocab}"
        raise ConfigError(f"{sizes}. Choose a reference with the same vocabulary.")
    vocabs = {name: models[name].vocab for name in ("policy", *config.algorithm.distilled)}
    shared = min(vocabs.values())
    for name, vocab in vocabs.items():
        role = config.role_of(name)
        tp = config.layout_of(role).tp if role != "train" or config.has_trainer else 1
        last_rank_start = math.ceil(vocab / tp) * (tp - 1)
        if last_rank_start >= shared:
            problem = f"a {role} rank would hold none of the {shared} tokens"
            raise ConfigError(f"{problem}. Lower `tensor_model_parallel_size`.")


def _check_model(config: Config, name: str, model: Architecture) -> None:
    role = config.role_of(name)
    pool = config.pool(role)
    layout = config.layout_of(role)
    per_node = _gpus_per_node(pool)
    if name == "critic":
        choose_adapters(config.lora, model)
    if name == "policy":
        return check_layout(layout, model, pool.gpus, per_node)
    try:
        check_layout(layout.for_another(has_experts=model.experts > 0), model, pool.gpus, per_node)
    except ConfigError as error:
        whose = "has the trainer's layout" if pool.name == "train" else "takes its layout from the teacher block"
        raise ConfigError(f"`{model_key(name)}` {whose}, where {error}") from None


def _gpus_per_node(pool: Pool) -> int:
    return pool.gpus // nodes_for(pool, together=1)[0]


def check_same_tokenizer(policy: Path, other: Path, name: str) -> None:
    """Where both have a tokenizer.json, every id that both use must stand for the same text."""
    files = [folder / "tokenizer.json" for folder in (policy, other)]
    if policy == other or not all(file.exists() for file in files) or filecmp.cmp(files[0], files[1], shallow=False):
        return
    ours, theirs = map(_tokens, files)
    if differing := [token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]]:
        token = min(differing)
        found = f"id {token} is {theirs[token]!r}, not {ours[token]!r}"
        problem = f"`{model_key(name)}` has another tokenizer than `model`: {found}"
        raise ConfigError(f"{problem}. Choose a model that shares it.")


def _tokens(file: Path) -> dict[int, str]:
    try:
        fields = json.loads(file.read_bytes())
        vocab = fields["model"]["vocab"]
        if isinstance(vocab, dict):
            texts = {id_: text for text, id_ in vocab.items()}
        else:  # a Unigram model's pairs of text and score
            texts = {id_: entry[0] for id_, entry in enumerate(vocab)}
        return texts | {token["id"]: token["content"] for token in fields.get("added_tokens", ())}
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{file} is damaged ({error!r}). Download the model again.") from None
