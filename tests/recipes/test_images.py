"""Rows with images, against transformers' own forward pass over each whole sequence with its pixels."""

import peft
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
import transformers
from trl.experimental.gkd import GKDTrainer

from suite.recipes.kto import mismatched
from tests.support import parity, vision
from tests.support.harness import layout, train

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough
TRAINED = dict(freeze_vit=False, freeze_aligner=False)
TP2_PP2 = layout(tp=2, pp=2)
SPLIT = layout(tp=2, pp=2, sequence_parallel=True)
TOWER = ("visual", "vision_model", "vision_tower", "connector", "multi_modal_projector")
ALIGNER = ("merger", "connector", "projector")


def run(folder, model, recipe="sft", without_images=(), **settings):
    rows = vision.write_rows(folder / "rows", recipe, without_images=without_images)
    return train(folder, model, recipe=recipe, dataset=rows, **{"max_tokens_per_microbatch": 160} | settings)


def part_of(name):
    if not any(word in name for word in TOWER):
        return "llm"
    return "aligner" if any(word in name for word in ALIGNER) else "vit"


def reference(trace):
    model = parity.load(trace.config.model.model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not getattr(trace.config.model, f"freeze_{part_of(name)}"))
    return model


def dpo_loss(model, start, trace, step):
    groups = trace.steps[step - 1][0]
    own, before = (torch.stack([each.sum() for each in parity.logprobs(m, groups)]) for m in (model, start))
    chosen, rejected = (own - before.detach()).view(-1, 2).T
    return -F.logsigmoid(trace.config.algorithm.beta * (chosen - rejected)).mean()


LOSSES = {"sft": parity.sft_loss, "dpo": dpo_loss, "grpo": parity.grpo_loss}


def case(recipe, family, name, settings, marks=thorough):
    return pytest.param(recipe, family, settings, id=f"{recipe}-{family}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("recipe", "family", "settings"),
    [
        case("sft", "idefics3", "one-frozen", {}),
        case("sft", "qwen2_5_vl", "one-trained", TRAINED),
        case("sft", "gemma3", "tp2-pp2-frozen", TP2_PP2),
        case("sft", "qwen3_vl", "tp2-pp2-trained", SPLIT | TRAINED, marks=()),
        case("dpo", "qwen3_vl", "one-frozen", {}),
        case("dpo", "gemma3", "one-trained", TRAINED, marks=()),
        case("dpo", "qwen2_5_vl", "tp2-pp2-frozen", SPLIT),
        case("dpo", "idefics3", "tp2-pp2-trained", TP2_PP2 | TRAINED),
        case("grpo", "gemma3", "one-frozen", {}),
        case("grpo", "qwen3_vl", "one-trained", TRAINED, marks=()),
        case("grpo", "idefics3", "tp2-pp2-frozen", TP2_PP2),
        case("grpo", "qwen3_5", "tp2-pp2-trained", SPLIT | TRAINED),
        case("sft", "gemma3", "cp2-recomputed", layout(cp=2, recompute_granularity="full") | TRAINED),
        case("sft", "qwen3_5_moe", "cp2-ep2", layout(cp=2, ep=2) | TRAINED),
        case("sft", "qwen2_5_vl", "aligner-alone", layout(pp=2, freeze_llm=True, freeze_aligner=False)),
    ],
)
def test_training_equals_transformers(tmp_path, recipe, family, settings):
    trace = run(tmp_path, vision.saved(family), recipe, **settings)
    first, second, text, two = trace.steps[0][0][:4]
    assert first.images != second.images and not text.images and len(two.images) == 2
    parity.assert_matches(trace, LOSSES[recipe], reference(trace))
    if recipe == "grpo":
        assert max(trace.column("logprob_gap")) < 1e-4


@thorough
def test_a_rank_and_a_whole_step_may_have_no_image(tmp_path):
    def loss(model, *rest):
        """The tower's gradient is then zero, and the optimizer still steps."""
        return parity.sft_loss(model, *rest) + 0 * sum(parameter.sum() for parameter in model.parameters())

    settings = layout(dp=2, overlap_param_gather=True) | TRAINED
    trace = run(tmp_path, vision.saved("qwen3_vl"), without_images=range(1, 16), **settings)
    assert [sum(len(group.images) for group in groups) for groups, _ in trace.steps] == [1, 0]
    parity.assert_matches(trace, loss, reference(trace))


@thorough
def test_adapters_on_the_tower_equal_peft(tmp_path):
    settings = dict(tuner_type="lora", lora_rank=4, target_regex=r".*\.(q_proj|qkv|linear_fc2)") | SPLIT | TRAINED
    trace = run(tmp_path, vision.saved("qwen3_vl"), "grpo", **settings)
    trained = parity.assert_matches(trace)
    assert max(trace.column("logprob_gap")) < 1e-4
    assert {part_of(name) for name in parity.read_weights(trace.checkpoint)} == {"vit", "aligner", "llm"}

    groups = trace.steps[0][0][:1]
    adapted = peft.PeftModel.from_pretrained(parity.load(vision.saved("qwen3_vl")), trace.checkpoint)
    for loaded in (adapted, parity.load(f"{trace.checkpoint}-merged")):
        torch.testing.assert_close(parity.logprobs(loaded, groups), parity.logprobs(trained, groups), atol=1e-3, rtol=0)


@thorough
def test_the_tower_has_a_rate_of_its_own(tmp_path):
    source = vision.saved("idefics3")
    rates = dict(lr=1e-2, vit_lr=1e-3, aligner_lr=1e-4)
    trace = run(tmp_path, source, train_iters=1, weight_decay=0, adam_eps=1e-12, **rates, **TRAINED)
    before, after = parity.read_weights(source), parity.read_weights(trace.checkpoint)
    for part, rate in zip(("llm", "vit", "aligner"), rates.values(), strict=True):
        moved = max((after[name] - before[name]).abs().max() for name in before if part_of(name) == part)
        assert moved == pytest.approx(rate, rel=0.01)  # Adam's first step is its rate


@thorough
def test_a_reward_model_sees_the_images_through_its_own_processor(tmp_path):
    trained = run(tmp_path / "rm", vision.saved("idefics3"), "rm", train_iters=1).checkpoint
    settings = dict(reward_model=trained, reward_weights=[0, 1], train_iters=1)
    trace = run(tmp_path, vision.saved("qwen3_vl"), "ppo", **settings)

    processor = transformers.AutoProcessor.from_pretrained(trained, backend="pil")
    body, score = transformers.AutoModel.from_pretrained(trained), parity.read_weights(trained)["score.weight"]
    for group, record in zip(trace.steps[0][0], trace.completions[::2], strict=True):
        chat = [*record["prompt"], {"role": "assistant", "content": record["completion"]}]
        pictures = [[PIL.Image.open(image.path) for image in group.images]] if group.images else None
        inputs = processor(text=processor.tokenizer.apply_chat_template(chat, tokenize=False), images=pictures)
        wanted = body(**inputs.convert_to_tensors("pt")).last_hidden_state[0, -1] @ score[0]
        assert record["reward"] == pytest.approx(wanted.item(), abs=1e-5)


@thorough
def test_kto_pairs_each_image_with_another_answer(tmp_path):
    trace = run(tmp_path, vision.saved("gemma3"), "kto", ref_model=vision.saved("gemma3", seed=1), train_iters=1)
    others = mismatched(trace.steps[0][0])
    own, before = (
        torch.cat(parity.logprobs(parity.load(vision.saved("gemma3", seed=s)), others)).sum() for s in (0, 1)
    )
    assert trace.column("kl") == pytest.approx([max(0, (own - before).item() / len(others))], abs=1e-4)


@thorough
def test_a_checkpoint_holds_the_processor_as_the_run_used_it(tmp_path):
    changes = dict(do_image_splitting=False, max_image_size={"longest_edge": 4}, image_seq_len=1)
    trace = run(tmp_path, vision.saved("idefics3"), processor_kwargs=changes, train_iters=1)
    (image,) = trace.steps[0][0][0].images
    inputs = transformers.AutoProcessor.from_pretrained(trace.checkpoint, backend="pil")(
        text="<image>", images=PIL.Image.open(image.path)
    )
    assert inputs["input_ids"][0].count(vision.IDS["<image>"]) == image.tokens == 1
    assert parity.load(trace.checkpoint)(**inputs.convert_to_tensors("pt")).logits.isfinite().all()


@thorough
@pytest.mark.parametrize("settings", [dict(lmbda=1), dict(lmbda=0, seq_kd=True)], ids=["student", "teacher"])
def test_a_teacher_sees_the_images(tmp_path, settings):
    def logits(model, groups):
        sequences = [(group, *sequence) for group in groups for sequence in parity.sequences([group])]
        return torch.cat(
            [
                model(**vision.arguments(model, group, ids)).logits[0, :-1][scored[1:]]
                for group, ids, scored in sequences
            ]
        )

    def loss(model, start, trace, step):
        student, target = (logits(each, trace.steps[step - 1][0]) for each in (model, parity.load(teacher)))
        return GKDTrainer.generalized_jsd_loss(student, target.detach(), beta=0.5, temperature=0.7)

    teacher = vision.saved("qwen3_vl", seed=1)
    trace = run(tmp_path, vision.saved("qwen2_5_vl"), "gkd", teacher_model=teacher, beta=0.5, **settings)
    assert trace.steps[0][0][0].images
    parity.assert_matches(trace, loss, reference(trace))
