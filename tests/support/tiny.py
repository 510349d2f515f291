"""Tiny random models of every family, saved by transformers, and rows for them."""

import json
import random
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

VOCAB = 101  # divides by no parallel size
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
FAMILIES = {
    "llama": ("Llama", dict(tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE)),
    "mistral": (
        "Mistral",
        dict(sliding_window=5, rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=1e3)),
    ),
    "qwen2": ("Qwen2", dict(use_sliding_window=True, sliding_window=7, max_window_layers=3)),
    "qwen3": ("Qwen3", dict(tie_word_embeddings=True)),
    "qwen3_moe": (
        "Qwen3Moe",
        dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, norm_topk_prob=False),
    ),
    "mixtral": ("Mixtral", dict(num_local_experts=4, num_experts_per_tok=2, tie_word_embeddings=True)),
}


def tokenizer():
    """One token per character, and a token "ab" that encoding never gives: tokenising a sample again can change it."""
    pieces = ["<pad>", "<|im_start|>", "<|im_end|>", *string.printable[:95], "\n", "ab", "<unk>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>", unk_token="<unk>",
        extra_special_tokens=["<|im_start|>"], chat_template=TEMPLATE,
    )  # fmt: skip


def save_model(folder, family="llama", seed=0, **overrides):
    name, fields = FAMILIES[family]
    shape = dict(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=48, head_dim=8, num_hidden_layers=5,
        num_attention_heads=8, num_key_value_heads=2, max_position_embeddings=256, initializer_range=0.1,
        eos_token_id=2, bos_token_id=None, pad_token_id=None,
    )  # fmt: skip
    kind = getattr(transformers, f"{name}ForCausalLM")
    torch.manual_seed(seed)
    model = kind(kind.config_class(**shape | fields | overrides))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms of all ones and biases of zero would hide a wrong mapping
            parameter.data.uniform_(0.5, 1.5)
    model.generation_config.eos_token_id = [2, *range(39, 51)]  # so that random completions end at varied lengths
    model.save_pretrained(folder, max_shard_size="100KB")
    tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, recipe, count=16, seed=0):
    rng = random.Random(seed)

    def text(most=12):
        return "".join(rng.choices(string.ascii_lowercase + string.digits, k=rng.choice([1, 2, most // 2, most])))

    def chat(turns):
        return [{"role": ("user", "assistant")[turn % 2], "content": text()} for turn in range(turns)]

    def search():
        return {
            "query": text() + "?",
            "positives": [text() + "+"],
            "negatives": [text() for _ in range(rng.randint(1, 4))],
        }

    forms = {
        "sft": lambda: {"messages": chat(rng.choice([2, 2, 4]))},
        "pretrain": lambda: {"text": text(40)},
        "grpo": lambda: {"messages": chat(1), "answer": text()},
        "ppo": lambda: forms["grpo"](),
        "gkd": lambda: forms["sft"](),
        "dpo": lambda: {"messages": chat(2), "rejected_response": text() + "-"},
        "rm": lambda: {"messages": chat(2), "rejected_response": text() + "-", "margin": rng.choice([0, 0.5])},
        "kto": lambda: {"messages": chat(2), "label": rng.random() < 0.5},
        "embedding": search,
        "reranker": search,
        "generative_reranker": search,
    }
    path.write_text("".join(json.dumps(forms[recipe]()) + "\n" for _ in range(count)))
    return path
