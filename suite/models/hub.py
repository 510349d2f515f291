"""Finding a model's files, in a folder or on the Hugging Face hub. The cache comes first, as nodes may be offline."""

import contextlib
import json
from pathlib import Path

from suite.common.errors import ConfigError
from suite.models.tower import PROCESSOR_FILES

INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def at_revision(model: str, revision: str | None) -> str:
    """A model of the hub is written NAME, or NAME@REVISION with a branch, a tag or a commit."""
    return f"{split_revision(model)[0]}@{revision}" if revision else model


def split_revision(model: str) -> tuple[str, str | None]:
    name, _, revision = model.partition("@")
    return (model, None) if Path(model).is_absolute() else (name, revision or None)


def commit_of(model: str) -> str:
    """Of a model of the hub. The cache names each snapshot by its commit."""
    return config_folder(model).name


def config_folder(model: str) -> Path:
    """A folder that holds at least config.json, and the settings of any image processor."""
    return _local(model) or _cached(model) or _download(model, ["config.json", PROCESSOR_FILES])


def model_folder(model: str, trust_remote_code: bool = False, weights: bool = True) -> Path:
    """A folder that holds the config, the tokenizer and, unless they are not needed, all weights."""

    def missing(folder: Path) -> list[str]:
        return [file.name for file in weight_files(folder) if weights and not file.exists()]

    folder = _local(model)
    if folder is None:
        folder = _cached(model)
        if folder is None or missing(folder) or not (folder / "tokenizer.json").exists():
            patterns = list(_SMALL_FILES)
            if weights:
                patterns.append("model*.safetensors")
            if trust_remote_code:
                patterns.append("*.py")
            folder = _download(model, patterns)
            if missing(folder):  # the index names further files, such as mtp.safetensors
                folder = _download(model, missing(folder))
    if absent := missing(folder):
        problem = f"the model {model} has no {absent[0]}. Weights must be complete and in safetensors format"
        raise ConfigError(f"{problem}; transformers' save_pretrained converts older ones.")
    return folder


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    try:
        return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise ConfigError(f"{folder / INDEX} is damaged ({error}). Download the model again.") from None


def _local(model: str) -> Path | None:
    folder = Path(model)
    if not folder.is_absolute():
        return None
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ConfigError(f"the model {model} is a LoRA adapter. Merge it first, with `hetsuite export`.")
    if not (folder / "config.json").exists():
        raise ConfigError(f"the model {model} is not a folder with a config.json. Give one, or a hub name.")
    return folder


def _cached(model: str) -> Path | None:
    from huggingface_hub import constants

    name, revision = split_revision(model)
    # The cache's documented layout. Asking the library would import its HTTP client, which `plan` has no time for.
    with contextlib.suppress(OSError, ValueError):
        repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        reference = repository / "refs" / (revision or "main")
        folder = repository / "snapshots" / (reference.read_text() if reference.exists() else reference.name)
        if (folder / "config.json").is_file():
            return folder
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # not the form of a hub name
        raise ConfigError(f"the model {model} is neither a folder under {Path.cwd()} nor a hub name.") from None
    return Path(found).parent if isinstance(found, str) else None


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    name, revision = split_revision(model)
    try:
        # A mirror's listing of a branch can name another commit than its files do.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises HTTP, socket and validation errors alike
        reason = str(error).strip().partition("\n")[0]
        problem = f"the model {model} is not a folder under {Path.cwd()}, and the hub did not serve it ({reason})"
        raise ConfigError(f"{problem}. Check the name; a gated model needs `hf auth login`.") from None
