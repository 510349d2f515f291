"""Tiny models in the forms in which large ones are published: inside a wrapper, with spare heads, or quantised."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import hosted, tiny

_QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, num_position_embeddings=16)
_GEMMA_TOWER = dict(
    num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, image_size=8, patch_size=4
)
TOWERS = {"qwen3_5": _QWEN_TOWER, "qwen3_5_moe": _QWEN_TOWER, "gemma3": _GEMMA_TOWER}


def read_files(folder):
    return {key: tensor.clone() for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def rewrite(folder, weights, **fields):
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file({key: weight.contiguous() for key, weight in weights.items()}, folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def save_stacked(folder, family):
    """Under the names of transformers' modules, where all experts of a layer are one tensor."""
    model = hosted.model(family)
    model.save_pretrained(folder, save_original_format=False)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def save_wrapped(folder, family, **overrides):
    """A vision-language model. Qwen's also have stacked experts and a head that predicts a further token."""
    text = hosted.model(f"{family}_text", **overrides)
    config = transformers.CONFIG_MAPPING[family](
        text_config=text.config.to_dict(),
        vision_config=TOWERS[family] | {"out_hidden_size": text.config.hidden_size},
        tie_word_embeddings=text.config.tie_word_embeddings,
        **({"mm_tokens_per_image": 4} if family == "gemma3" else {}),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.get_decoder().load_state_dict(text.get_decoder().state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.generation_config.eos_token_id = [2, *range(39, 51)]
    model.save_pretrained(folder, save_original_format=family == "gemma3")
    if family != "gemma3":
        rewrite(folder, read_files(folder) | {"mtp.fc.weight": torch.randn(4, 8).bfloat16()})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    tiny.tokenizer().save_pretrained(folder)
    return folder


def to_fp8(folder, block, scales="weight_scale_inv", shape=None, **settings):
    """Quantise the layers' projections. Return what the files then stand for, worked out element by element."""
    weights, exact = {}, {}
    for key, weight in read_files(folder).items():
        weights[key] = exact[key] = weight
        if key.endswith("proj.weight") or "proj_with_mqa" in key:
            rows, columns = (
                torch.arange(size) // (step or size) for size, step in zip(weight.shape, block, strict=True)
            )
            grid = (1 + torch.rand(rows[-1] + 1, columns[-1] + 1)) / 512
            factors = grid[rows[:, None], columns]
            weights[key] = (weight / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
            weights[key.replace(".weight", f".{scales}")] = grid if shape is None else grid.view(shape)
            exact[key] = weights[key].float() * factors
    rewrite(folder, weights, quantization_config={"quant_method": "fp8"} | settings)
    return exact


def to_mxfp4(folder):
    """Random codes in place of the experts' weights."""
    weights = read_files(folder)
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        weights[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return rewrite(folder, weights, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
