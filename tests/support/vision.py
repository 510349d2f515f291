"""Tiny vision-language models with their processors, rows with images, and transformers' own reading of those."""

import atexit
import functools
import json
import random
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import AddedToken

from tests.support import hosted, tiny

VOCAB = 115
SPECIAL = [
    "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<start_of_image>", "<image_soft_token>",
    "<end_of_image>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
]  # fmt: skip
IDS = {token: tiny.VOCAB + number for number, token in enumerate(SPECIAL)}
QWEN_TOWER = dict(depth=3, hidden_size=16, intermediate_size=24, num_heads=2, patch_size=2, out_hidden_size=32)
SIGLIP = dict(
    num_hidden_layers=2, hidden_size=16, intermediate_size=24, num_attention_heads=2, patch_size=2, image_size=8
)
QWEN_TOKENS = dict(
    image_token_id=IDS["<|image_pad|>"], video_token_id=IDS["<|video_pad|>"],
    vision_start_token_id=IDS["<|vision_start|>"], vision_end_token_id=IDS["<|vision_end|>"],
)  # fmt: skip
QWEN3_TOWER = QWEN_TOWER | dict(num_position_embeddings=16)
WHOLE_M_ROPE = dict(rope_parameters=hosted.ROPE | dict(mrope_section=[4, 2, 2]))
# The family of the text model with changes to it, the tower, and the other fields.
FAMILIES = {
    "qwen2_5_vl": (
        "qwen2_5_vl_text",
        dict(rope_parameters=hosted.ROPE | dict(mrope_section=[2, 1, 1]), use_sliding_window=False),
        QWEN_TOWER | dict(fullatt_block_indexes=[1], window_size=8),
        QWEN_TOKENS,
    ),
    "qwen3_vl": ("qwen3_vl_text", WHOLE_M_ROPE, QWEN3_TOWER | dict(deepstack_visual_indexes=[0, 1]), QWEN_TOKENS),
    "qwen3_5": ("qwen3_5_text", {}, QWEN3_TOWER, QWEN_TOKENS),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, QWEN3_TOWER, QWEN_TOKENS),
    "idefics3": ("llama", {}, SIGLIP, dict(scale_factor=2, image_token_id=IDS["<image>"], pad_token_id=0)),
    "gemma3": (
        "gemma3_text",
        {},
        SIGLIP | dict(vision_use_head=False),
        dict(
            mm_tokens_per_image=4,
            image_token_index=IDS["<image_soft_token>"],
            boi_token_index=IDS["<start_of_image>"],
            eoi_token_index=IDS["<end_of_image>"],
        ),
    ),
}
_NORMALISED = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
_QWEN_PIXELS = dict(patch_size=2, merge_size=2, size={"shortest_edge": 16, "longest_edge": 200})
# What the template writes for an image, the image processor's class and settings, and the processor's settings.
PROCESSORS = {
    "qwen": ("<|vision_start|><|image_pad|><|vision_end|>", "Qwen2VLImageProcessor", _QWEN_PIXELS, {}),
    "idefics3": (
        "<image>",
        "Idefics3ImageProcessor",
        dict(size={"longest_edge": 16}, max_image_size={"longest_edge": 8}),
        dict(image_seq_len=4),
    ),
    "gemma3": (
        "<start_of_image>",
        "Gemma3ImageProcessor",
        dict(size={"height": 8, "width": 8}),
        dict(image_seq_length=4),
    ),
}


def tokenizer(placeholder, **named):
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in SPECIAL])
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + placeholder + "' }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>", unk_token="<unk>",
        chat_template=tiny.TEMPLATE.replace("{{ m.content }}", content), **named,
    )  # fmt: skip


def save_model(folder, family, seed=0, **overrides):
    text_family, changes, tower, fields = FAMILIES[family]
    text = hosted.config(text_family, vocab_size=VOCAB, **changes | overrides)
    tower = tower | ({"out_hidden_size": text.hidden_size} if "out_hidden_size" in tower else {})
    config = transformers.CONFIG_MAPPING[family](
        text_config=text.to_dict(), vision_config=tower | dict(initializer_range=0.1), **fields
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or not tensor.any():  # weights of exactly 0 or 1 would hide a wrong mapping
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor -= 3
    model.generation_config.eos_token_id = [2, *range(39, 51), *IDS.values()]  # transformers takes no stray image token
    model.save_pretrained(folder)

    placeholder, kind, pixels, settings = PROCESSORS["qwen" if family.startswith("qwen") else family]
    named = dict(boi_token="<start_of_image>", image_token="<image_soft_token>", eoi_token="<end_of_image>")
    made = tokenizer(placeholder, **named if family == "gemma3" else {})
    if family == "gemma3":
        made.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])  # those around an image merge with the text's
    made.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": kind} | _NORMALISED | pixels))
    if settings:
        (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


@functools.cache
def saved(family, seed=0):
    """The folder of a model, until the process ends."""
    folder = tempfile.mkdtemp(prefix=family)
    atexit.register(shutil.rmtree, folder)
    return save_model(Path(folder), family, seed)


def has_processor(folder):
    path = Path(folder, "preprocessor_config.json")
    return path.exists() and "image_processor_type" in path.read_text()


def write_rows(folder, recipe, count=16, without_images=()):
    """The first rows have equal text and different images. Later ones have no image, or two of other sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)

    def text(size):
        return "".join(rng.choices(string.ascii_lowercase, k=size))

    def picture(name, height, width):
        pixels = np.random.default_rng(rng.randrange(2**32)).integers(256, size=(height, width, 3), dtype=np.uint8)
        PIL.Image.fromarray(pixels).save(folder / f"{name}.png")
        return f"{name}.png"

    rows = []
    for number in range(count):
        prompt, images = "what is in this one?<image>say", [picture(number, 8, 12)]
        if number % 4 == 2 or number in without_images:
            prompt, images = text(9), []
        elif number % 4 == 3:
            prompt, images = f"<image>{text(2)}<image>", [picture(f"{number}b", 16, 4), images[0]]
        row = {"messages": [{"role": "user", "content": prompt}], "images": images}
        if recipe not in ("grpo", "ppo"):
            row["messages"].append({"role": "assistant", "content": "equal" if number < 2 else text(rng.randint(1, 6))})
        row |= {"rejected_response": text(3)} if recipe in ("dpo", "rm") else {}
        rows.append(row | ({"label": number % 3 > 0} if recipe == "kto" else {}))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def arguments(model, group, ids):
    """For transformers' forward pass over one of a group's sequences. The pixels come straight from the files."""
    by_mark = {image.mark: image for image in group.images}
    marks, pictures = ids[ids < 0].tolist(), []
    while marks:
        pictures.append(PIL.Image.open(by_mark[marks[0]].path))
        marks = marks[by_mark[marks[0]].tokens :]
    if not pictures:
        return {"input_ids": ids[None]}
    processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path, backend="pil")
    pixels = dict(processor([pictures], return_tensors="pt"))
    pixels.pop("num_crops", None)
    if "image_grid_thw" in pixels:
        pixels["mm_token_type_ids"] = (ids < 0).int()[None]
    if model.config.model_type == "gemma3":
        pixels["token_type_ids"] = (ids < 0).int()[None]
    ids = ids.where(ids != model.config.image_token_id, 0)  # sampled as a stop token, whose logits nothing reads
    return pixels | {"input_ids": ids.where(ids >= 0, model.config.image_token_id)[None]}
