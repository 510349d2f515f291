"""What a run reads: the models' files, the tokenizer and the rows."""

import json
from dataclasses import dataclass
from pathlib import Path

from suite.config.config import Config
from suite.data.dataset import Data, load_data
from suite.data.tokenizer import Tokenizer
from suite.errors import ConfigError
from suite.models.architecture import SCORE_HEAD
from suite.models.families import read_architecture
from suite.models.hub import model_folder, weight_files


@dataclass(frozen=True)
class Inputs:
    model: Path
    reference: Path | None
    tokenizer: Tokenizer
    max_length: int
    data: Data


def read_inputs(config: Config, weights: bool = True) -> Inputs:
    trusted = config.model.trust_remote_code
    model = model_folder(config.model.model, trusted, weights)
    reference = model_folder(config.reference_model, trusted, weights) if config.reference_model else None
    architecture = read_architecture(model)
    tokenizer = Tokenizer(model, config.data, trusted)
    if tokenizer.size > architecture.vocab:
        raise ConfigError(
            f"the tokenizer of {config.model.model} has {tokenizer.size} tokens, but the model has "
            f"{architecture.vocab}. Resize its embeddings with transformers first."
        )
    if reference and reference != model:
        _check_reference_tokenizer(model, reference)
    room = architecture.max_positions - (config.sampling.max_completion_length if config.sampling else 0)
    max_length = config.data.max_length or (room if room > 0 else architecture.max_positions)
    data = load_data(config.data, config.algorithm.rows, tokenizer, max_length=max_length, seed=config.run.seed)
    return Inputs(model, reference, tokenizer, max_length, data)


def head_notices(config: Config, model: Path) -> list[str]:
    """What to tell the user when a run starts from the folder `model`."""
    if config.algorithm.head != "score":
        return []
    from suite.weights.files import WeightFiles  # it imports torch

    if SCORE_HEAD in WeightFiles(weight_files(model)):
        return []
    return [f"{config.model.model} has no score head ({SCORE_HEAD}), so a new one starts from random weights."]


def _check_reference_tokenizer(model: Path, reference: Path) -> None:
    files = [folder / "tokenizer.json" for folder in (model, reference)]
    if all(file.exists() for file in files):
        ours, theirs = (json.loads(file.read_bytes())["model"].get("vocab") for file in files)
        if ours != theirs:
            raise ConfigError(
                f"`ref_model` ({reference}) has another tokenizer than `model`. Choose one that shares it."
            )
