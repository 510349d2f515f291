"""The files beside the weights that make a model for transformers, PEFT and sentence-transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from suite.models.architecture import Head
from suite.models.families import read_architecture
from suite.weights.adapters import Adapters

OPTIMIZER = "optimizer"
CRITIC = "critic"
RECORD = "hetsuite.json"


@dataclass(frozen=True)
class Description:
    """How a trained model differs from the one it started from."""

    head: Head
    dtype: str
    stop_tokens: list[int]
    pad_token: int
    max_length: int


def describe_model(folder: Path, source: Path, description: Description) -> None:
    model, head = read_architecture(source), description.head
    fields = json.loads((source / "config.json").read_bytes())
    suffix = {"lm": "ForCausalLM", "score": "ForSequenceClassification", "embedding": "Model"}[head]
    fields |= {"architectures": [model.family + suffix], "dtype": description.dtype}
    if "torch_dtype" in fields:
        fields["torch_dtype"] = description.dtype
    if head == "score":
        fields |= {"id2label": {"0": "score"}, "label2id": {"score": 0}, "pad_token_id": description.pad_token}
    _write(folder / "config.json", fields)
    if head == "lm":
        stored = source / "generation_config.json"
        generation = json.loads(stored.read_bytes()) if stored.exists() else {}
        _write(folder / stored.name, generation | {"eos_token_id": description.stop_tokens})
    if head == "embedding":
        _describe_sentence_model(folder, model.hidden, description.max_length)


def describe_adapter(folder: Path, base_model: str, adapters: Adapters, head: Head) -> None:
    fields = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if head == "score" else "CAUSAL_LM",
        "base_model_name_or_path": base_model,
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
