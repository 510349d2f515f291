"""Qwen3.5's architecture at the size of SmolLM2-135M, with that model's tokenizer and random weights."""

import dataclasses
from pathlib import Path

from benchmark.cases import STEPS

CASE = dataclasses.replace(STEPS["grpo"], title="GRPO, Qwen3.5's architecture, 2 x 8, 64 new tokens")
# Three of four layers are DeltaNet.
SHAPE = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24, "tie_word_embeddings": True,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256,
    "linear_num_key_heads": 9, "linear_num_value_heads": 9, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
}  # fmt: skip


def save_model(tokenizer_source: str, folder: Path) -> str:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE, **tokens)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
