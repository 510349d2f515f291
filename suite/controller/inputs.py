"""What a run reads: the models' files, the tokenizers and the rows."""

from dataclasses import dataclass
from pathlib import Path

from suite.client.teachers import teacher_of
from suite.common.errors import ConfigError
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.controller.preflight import check_images, check_same_tokenizer
from suite.data.dataset import Data, load_data
from suite.data.image_processor import ImageProcessor
from suite.data.tokenizer import Tokenizer
from suite.environments.dialogue import Dialogue
from suite.environments.toolkit import Toolkit, check_agent, describe_tools
from suite.models.architecture import SCORE_HEAD
from suite.models.hub import model_folder, weight_files
from suite.rewards.rows import RewardRows

_CHECKED_ROWS = 10_000


@dataclass(frozen=True)
class Inputs:
    models: dict[str, Path]  # policy, and those of reference, critic, teacher and reward that the run has
    vocab: int  # the tokens that every softmax covers: with a teacher, those that both models have
    tokenizer: Tokenizer
    reward_tokenizer: Tokenizer | None
    max_length: int
    data: Data
    reward_rows: RewardRows
    toolkit: Toolkit
    dialogues: dict[str, Dialogue]  # with tools or an environment: by the environment's name, or under the empty one
    judge_tokenizer: Tokenizer | None


def read_inputs(config: Config, weights: bool = True) -> Inputs:
    trusted = config.model.trust_remote_code
    models = {name: model_folder(source, trusted, weights) for name, source in config.models.items()}
    tokenizer = Tokenizer(models["policy"], config.data, trusted)
    for name, folder in models.items():
        if name not in ("reward", "judge"):
            check_same_tokenizer(models["policy"], folder, name)
            if tokenizer.size > (vocab := run_architecture(config, folder).vocab):
                problem = f"the tokenizer of {config.model.model} has {tokenizer.size} tokens, but {folder} has {vocab}"
                raise ConfigError(f"{problem}. Resize its embeddings with transformers first.")
    reward_tokenizer, with_own_template = None, config.data.model_copy(update={"chat_template": None})
    if "reward" in models:
        if weights and "reward_model" not in config.stand_ins and not has_score_head(models["reward"]):
            raise ConfigError(
                f"`reward_model: {config.models['reward']}` has no {SCORE_HEAD}. Train one with `recipe: rm`."
            )
        reward_tokenizer = Tokenizer(models["reward"], with_own_template, trusted)
    judge_tokenizer = Tokenizer(models["judge"], with_own_template, trusted) if "judge" in models else None
    if judge_tokenizer and not judge_tokenizer.template:
        raise ConfigError(f"`judge.model: {config.models['judge']}` has no chat template. Choose an instructed model.")

    policy = run_architecture(config, models["policy"])
    positions = policy.max_positions
    room = positions - (config.sampling.max_completion_length if config.sampling else 0)
    max_length = config.data.max_length or (room if room > 0 else positions)
    algorithm = config.algorithm
    loss = algorithm.retrieval_loss
    toolkit, dialogues = Toolkit(), {}
    if config.sampling and config.sampling.multi_turn:
        toolkit = describe_tools(config.sampling)
        dialogues = {name: Dialogue(tokenizer, toolkit.tools_of(name)) for name in toolkit.environments or [""]}
    data = load_data(
        config.data,
        algorithm.rows,
        tokenizer,
        max_length=max_length,
        seed=config.run.seed,
        loss=loss,
        tools=toolkit.tools_of("") if dialogues else None,
        images=ImageProcessor(policy.tower) if policy.tower else policy.why_no_images,
        keeps_teacher=bool(algorithm.teacher_names),
    )
    _check_recipe(config, tokenizer, data)
    _check_rows(config, toolkit, data)
    if data.has_images:
        check_images(config, {name: run_architecture(config, folder) for name, folder in models.items()})
    reward_rows = RewardRows.of(config.rewards, data) if config.rewards else RewardRows()
    vocab = min(run_architecture(config, models[name]).vocab for name in ("policy", *algorithm.distilled))
    return Inputs(
        models, vocab, tokenizer, reward_tokenizer, max_length, data, reward_rows, toolkit, dialogues, judge_tokenizer
    )


def _check_recipe(config: Config, tokenizer: Tokenizer, data: Data) -> None:
    """What would otherwise fail, or teach nothing, only after the models have loaded."""
    algorithm = config.algorithm
    if algorithm.needs_both_labels and len(data.train.classes) == 1:
        problem = "every document in `dataset` has the same relevance, so there is nothing to learn"
        raise ConfigError(f"{config.name}: {problem}. Add `negatives` to the rows, or rows with the other `label`.")
    for key, word in algorithm.label_words.items():
        if len(tokenizer.encode(word).ids) != 1:
            raise ConfigError(f"{config.name}: `{key}: {word}` is not one token of this model. Choose one that is.")


def _check_rows(config: Config, toolkit: Toolkit, data: Data) -> None:
    """That they give an agent its arguments, and that rows from all over name an environment and a teacher."""
    if config.sampling and config.sampling.agent:
        check_agent(config.sampling.agent, data.train.columns | data.validation.columns)
    names = config.algorithm.teacher_names
    for rows in (data.train, data.validation) if names or toolkit.environments.keys() - {""} else ():
        for example in map(rows.__getitem__, range(0, len(rows), 1 + len(rows) // _CHECKED_ROWS)):
            toolkit.environment_of(example)
            teacher_of(example, names)


def has_score_head(folder: Path) -> bool:
    from suite.weights.files import WeightFiles  # it imports torch

    return SCORE_HEAD in WeightFiles(weight_files(folder))
