"""The files beside the weights that make a model for transformers, PEFT and sentence-transformers."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.models.architecture import Architecture, Head
from suite.models.families import read_architecture
from suite.models.hub import split_revision
from suite.models.quantization import without_quantization
from suite.models.tower import PROCESSOR_FILES
from suite.models.traced import TracedArchitecture
from suite.weights.adapters import Adapters

OPTIMIZER = "optimizer"
CRITIC = "critic"
REFERENCE = "reference"  # with `sync_ref_model`
METHOD_STATE = "method.json"
RECORD = "hetsuite.json"
ONLY_TO_RESUME = (OPTIMIZER, CRITIC, REFERENCE, METHOD_STATE, RECORD)

_CLASS_SUFFIXES = {"lm": "ForCausalLM", "score": "ForSequenceClassification", "embedding": "Model"}


@dataclass(frozen=True)
class Description:
    """How a trained model differs from the one it started from."""

    head: Head
    dtype: str
    stop_tokens: list[int]
    pad_token: int
    max_length: int
    config_changes: dict[str, Any] = field(default_factory=dict)  # the fields of config.json that the run replaced
    processor_kwargs: dict[str, Any] = field(default_factory=dict)


def saved_class(model: Architecture, head: Head) -> str | None:
    """The class of transformers that loads this model with this head."""
    if isinstance(model, TracedArchitecture):
        if head == "score" and model.tower and "embedding" in model.classes:  # most have none; vLLM knows this name
            return model.classes.get(head, model.classes["embedding"].removesuffix("Model") + _CLASS_SUFFIXES[head])
        return model.classes.get(head)
    return model.family + _CLASS_SUFFIXES[head]


def check_saved_class(model: Architecture, head: Head) -> None:
    if not saved_class(model, head):
        kind = "one linear score on its decoder" if head == "score" else "the bare decoder"
        problem = f"transformers has no class for {model.family} with {kind}, so nothing could load what is trained"
        raise ConfigError(f"{problem}. For this recipe, choose a model of another family.")


def describe_model(folder: Path, source: Path, description: Description) -> None:
    model = read_architecture(source, description.config_changes)
    head = description.head
    fields = without_quantization(json.loads((source / "config.json").read_bytes()) | description.config_changes)
    fields.pop("auto_map", None)  # it names the repository's own code, and transformers' was trained
    fields["dtype"] = description.dtype
    if name := saved_class(model, head):
        fields["architectures"] = [name]
    for part in (fields, fields.get("text_config") or {}):
        part |= {key: description.dtype for key in ("dtype", "torch_dtype") if key in part}
        if head == "score" and part:
            part |= {"id2label": {"0": "score"}, "label2id": {"score": 0}, "pad_token_id": description.pad_token}
    _write(folder / "config.json", fields)
    describe_processor(folder, source, description.processor_kwargs)
    describe_generation(folder, source, description)
    if head == "embedding":
        _describe_sentence_model(folder, model.hidden, description.max_length)


def describe_processor(folder: Path, source: Path, changes: dict[str, Any]) -> None:
    """A change is to the image processor, unless the processor around it has that setting."""
    files = {path.name: json.loads(path.read_bytes()) for path in source.glob(PROCESSOR_FILES)}
    outer = files.get("processor_config.json", {})
    for key, value in changes.items():
        inner = [outer.get("image_processor", {}), files.get("preprocessor_config.json", {})]
        for settings in [outer] if key in outer else inner:
            settings[key] = value
    for name, settings in files.items():
        _write(folder / name, settings)


def describe_generation(folder: Path, source: Path, description: Description) -> None:
    if description.head == "lm":
        stored = source / "generation_config.json"
        generation = json.loads(stored.read_bytes()) if stored.exists() else {}
        _write(folder / stored.name, generation | {"eos_token_id": description.stop_tokens})


def make_tokenizer_portable(folder: Path) -> None:
    """transformers 4 fails on these two forms of transformers 5, which reads the older ones too."""
    path = folder / "tokenizer_config.json"
    fields = json.loads(path.read_bytes())
    if fields.get("tokenizer_class") == "TokenizersBackend":
        fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(fields.get("extra_special_tokens"), list):
        fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
    _write(path, fields)


def describe_adapter(folder: Path, base_model: str, adapters: Adapters, head: Head) -> None:
    name, revision = split_revision(base_model)
    fields = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if head == "score" else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": adapters.rank,
        "lora_alpha": adapters.scale * adapters.rank,
        "lora_dropout": adapters.dropout,
        **adapters.peft_targets(head),
        "bias": "none",
        "inference_mode": True,
    }
    _write(folder / "adapter_config.json", fields)


def _describe_sentence_model(folder: Path, hidden: int, max_length: int) -> None:
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    _write(
        folder / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
    )
    _write(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": hidden, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    _write(folder / "1_Pooling" / "config.json", pooling)


def _write(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
