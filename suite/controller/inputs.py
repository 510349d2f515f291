"""What a run reads: the models' files, the tokenizers and the rows."""

from dataclasses import dataclass
from pathlib import Path

from suite.common.errors import ConfigError
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.controller.preflight import check_images, check_same_tokenizer
from suite.data.dataset import Data, load_data
from suite.data.image_processor import ImageProcessor
from suite.data.tokenizer import Tokenizer
from suite.environments.dialogue import Dialogue
from suite.environments.toolbox import describe_tools
from suite.models.architecture import SCORE_HEAD
from suite.models.hub import model_folder, weight_files
from suite.rewards.rows import RewardRows


@dataclass(frozen=True)
class Inputs:
    models: dict[str, Path]  # policy, and those of reference, critic, teacher and reward that the run has
    vocab: int  # the tokens that every softmax covers: with a teacher, those that both models have
    tokenizer: Tokenizer
    reward_tokenizer: Tokenizer | None
    max_length: int
    data: Data
    reward_rows: RewardRows
    dialogue: Dialogue | None  # with tools or an environment


def read_inputs(config: Config, weights: bool = True) -> Inputs:
    trusted = config.model.trust_remote_code
    models = {name: model_folder(source, trusted, weights) for name, source in config.models.items()}
    tokenizer = Tokenizer(models["policy"], config.data, trusted)
    for name, folder in models.items():
        if name != "reward":
            check_same_tokenizer(models["policy"], folder, name)
            if tokenizer.size > (vocab := run_architecture(config, folder).vocab):
                problem = f"the tokenizer of {config.model.model} has {tokenizer.size} tokens, but {folder} has {vocab}"
                raise ConfigError(f"{problem}. Resize its embeddings with transformers first.")
    reward_tokenizer = None
    if "reward" in models:
        if weights and "reward_model" not in config.stand_ins and not has_score_head(models["reward"]):
            raise ConfigError(
                f"`reward_model: {config.models['reward']}` has no {SCORE_HEAD}. Train one with `recipe: rm`."
            )
        reward_tokenizer = Tokenizer(models["reward"], config.data.model_copy(update={"chat_template": None}), trusted)

    policy = run_architecture(config, models["policy"])
    positions = policy.max_positions
    room = positions - (config.sampling.max_completion_length if config.sampling else 0)
    max_length = config.data.max_length or (room if room > 0 else positions)
    algorithm = config.algorithm
    loss = algorithm.retrieval_loss
    tools = describe_tools(config.sampling) if config.sampling and config.sampling.multi_turn else None
    dialogue = None if tools is None else Dialogue(tokenizer, tools)
    data = load_data(
        config.data,
        algorithm.rows,
        tokenizer,
        max_length=max_length,
        seed=config.run.seed,
        loss=loss,
        tools=tools,
        images=ImageProcessor(policy.tower) if policy.tower else policy.why_no_images,
    )
    _check_recipe(config, tokenizer, data)
    if data.has_images:
        check_images(config, {name: run_architecture(config, folder) for name, folder in models.items()})
    reward_rows = RewardRows.of(config.rewards, data) if config.rewards else RewardRows()
    vocab = min(run_architecture(config, models[name]).vocab for name in ("policy", "teacher") if name in models)
    return Inputs(models, vocab, tokenizer, reward_tokenizer, max_length, data, reward_rows, dialogue)


def _check_recipe(config: Config, tokenizer: Tokenizer, data: Data) -> None:
    """What would otherwise fail, or teach nothing, only after the models have loaded."""
    algorithm = config.algorithm
    if algorithm.needs_both_labels and len(data.train.classes) == 1:
        problem = "every document in `dataset` has the same relevance, so there is nothing to learn"
        raise ConfigError(f"{config.name}: {problem}. Add `negatives` to the rows, or rows with the other `label`.")
    for key, word in algorithm.label_words.items():
        if len(tokenizer.encode(word).ids) != 1:
            raise ConfigError(f"{config.name}: `{key}: {word}` is not one token of this model. Choose one that is.")


def has_score_head(folder: Path) -> bool:
    from suite.weights.files import WeightFiles  # it imports torch

    return SCORE_HEAD in WeightFiles(weight_files(folder))
