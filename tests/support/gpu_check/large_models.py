"""Models of real shapes with random weights. Without a GPU they are shrunk."""

import json

import torch

from suite.models.families import read_architecture
from suite.weights.files import write_weights
from tests.support import tiny

QWEN3_06B = dict(
    model_type="qwen3", vocab_size=151936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28,
    num_attention_heads=16, num_key_value_heads=8, head_dim=128, max_position_embeddings=40960,
    rope_theta=1e6, tie_word_embeddings=True, eos_token_id=2,
)  # fmt: skip
# Two of its 48 layers: 1.9 billion parameters, which train on one 80 GB GPU.
QWEN3_30B_A3B = QWEN3_06B | dict(
    model_type="qwen3_moe", hidden_size=2048, intermediate_size=6144, num_hidden_layers=2, num_attention_heads=32,
    num_key_value_heads=4, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    tie_word_embeddings=False,
)  # fmt: skip
SHRUNK = dict(
    vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2, head_dim=8, num_experts=16,
    moe_intermediate_size=32,
)  # fmt: skip
# The settings that a user would have, in place of the harness's tiny ones.
REAL = dict(tensors=False, torch_dtype=None, no_save_optim=True, lr=1e-6, weight_bucket_mb=None, offload_bucket_mb=None)


def save_large_model(machine, folder, config):
    if not machine.gpus:
        config = {key: SHRUNK.get(key, value) for key, value in config.items()}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = read_architecture(folder).shapes()
    write_weights(folder, ((name, _weight(shape).bfloat16()) for name, shape in shapes.items()))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def _weight(shape):
    return torch.empty(shape).normal_(std=0.02) if len(shape) > 1 else torch.ones(shape)
