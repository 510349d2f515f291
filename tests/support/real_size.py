"""The shapes of published models, as folders that hold only a config.json."""

import json

from launchers.cli import examples

_QWEN3 = dict(
    model_type="qwen3", vocab_size=151_936, head_dim=128, num_key_value_heads=8, max_position_embeddings=40_960
)
SHAPES = {
    "Qwen/Qwen3-0.6B": _QWEN3 | dict(
        hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_hidden_layers=28, tie_word_embeddings=True
    ),
    "Qwen/Qwen3-8B": _QWEN3 | dict(
        hidden_size=4096, intermediate_size=12_288, num_attention_heads=32, num_hidden_layers=36
    ),
    "Qwen/Qwen3-32B": _QWEN3 | dict(
        hidden_size=5120, intermediate_size=25_600, num_attention_heads=64, num_hidden_layers=64
    ),
    "Qwen/Qwen3-30B-A3B": _QWEN3 | dict(
        model_type="qwen3_moe", hidden_size=2048, num_attention_heads=32, num_key_value_heads=4, num_hidden_layers=48,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "Qwen/Qwen3-235B-A22B": _QWEN3 | dict(
        model_type="qwen3_moe", hidden_size=4096, num_attention_heads=64, num_key_value_heads=4, num_hidden_layers=94,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536,
    ),
    "Qwen/Qwen3.5-9B": dict(
        model_type="qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"],
        vision_config=dict(out_hidden_size=4096),
        text_config=dict(
            vocab_size=248_320, hidden_size=4096, intermediate_size=12_288, num_hidden_layers=32,
            num_attention_heads=16, num_key_value_heads=4, head_dim=256, linear_num_key_heads=16,
            linear_num_value_heads=32, max_position_embeddings=262_144,
        ),
    ),
    "openai/gpt-oss-20b": dict(
        model_type="gpt_oss", vocab_size=201_088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=24,
        num_attention_heads=64, num_key_value_heads=8, head_dim=64, sliding_window=128, num_local_experts=32,
        num_experts_per_tok=4, quantization_config=dict(quant_method="mxfp4"),
    ),
}  # fmt: skip
EXAMPLES = [name for name, summary in examples.examples().items() if summary.startswith("Real size")]
TRACED = ("qwen3_5_9b_grpo", "gpt_oss_20b_grpo")  # the examples whose first plan takes seconds


def write_models(folder):
    """From `folder`, their hub names are then paths, and nothing asks the hub."""
    for name, fields in SHAPES.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(fields))
    (folder / "openai" / "gsm8k").mkdir()  # beside a model of that maker, the data set's name is a path too
