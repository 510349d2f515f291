"""DPO, KTO and reward models equal TRL's trainers, which tokenise and pad the same rows for themselves."""

import json
import math
import shutil
import tempfile
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from launchers.cli.export import export
from suite.batch.groups import Branch, Group
from suite.recipes.kto import mismatched
from tests.recipes.cases import thorough, variant
from tests.support import harness, parity, tiny
from tests.support.harness import layout
from tests.support.references import (
    LORA,
    SMALL,
    assert_scores,
    case,
    classifier,
    in_each_layout,
    train_and_compare,
    words,
    write,
)

word = words()
PAIRS = [{"prompt": word(), "chosen": word(), "rejected": word(), "margin": i % 3 / 4} for i in range(16)]
VERDICTS = [{"prompt": word(), "completion": word(), "label": i % 3 != 1} for i in range(16)]
LORA_CP2 = layout(cp=2) | LORA


def asked(row):
    """TRL would also train what a template puts after the stop token, so it gets the prompt as text."""
    return row | {"prompt": f"<|im_start|>u:{row['prompt']}<|im_end|>\n<|im_start|>a:"}


def conversation(row, side):
    return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]


def trl_trainer(name, model, rows, models=(), **arguments):
    in_order = mock.patch.object(datasets.Dataset, "shuffle", lambda rows, seed: rows)  # KTO pairs neighbours
    with tempfile.TemporaryDirectory() as folder, in_order:
        arguments = getattr(trl, f"{name}Config")(
            folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[],
            per_device_train_batch_size=len(rows), **arguments,
        )  # fmt: skip
        return getattr(trl, f"{name}Trainer")(
            model,
            args=arguments,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tiny.tokenizer(),
            **dict(models),
        )


def trl_loss(trainer, model, rows=None, **more):
    return trainer.compute_loss(model, trainer.data_collator(rows or list(trainer.train_dataset)) | more)


def trl_dpo(model, start, rows, config):
    dpo = config.algorithm
    # TRL smooths labels in its AOT loss, which for a batch of one pair is the smoothed sigmoid loss.
    kind = "aot" if dpo.label_smoothing else dpo.loss_type
    trainer = trl_trainer(
        "DPO", model, [asked(row) for row in rows],
        {"ref_model": parity.load(dpo.ref_model) if dpo.ref_model else start},
        beta=dpo.beta, label_smoothing=dpo.label_smoothing,
        loss_type=[kind, "sft"], loss_weights=[1, dpo.rpo_alpha],
    )  # fmt: skip
    if dpo.label_smoothing:
        return torch.stack([trl_loss(trainer, model, [row]) for row in trainer.train_dataset]).mean()
    if dpo.reference_free:
        trainer.precompute_ref_logps, zeros = True, torch.zeros(len(rows))
        return trl_loss(trainer, model, ref_chosen_logps=zeros, ref_rejected_logps=zeros)
    return trl_loss(trainer, model)


def trl_kto(model, start, rows, config):
    kto = config.algorithm
    trainer = trl_trainer(
        "KTO", model, [asked(row) for row in rows * (1 + (len(rows) == 1))],
        {"ref_model": parity.load(kto.ref_model) if kto.ref_model else start},
        beta=kto.beta, desirable_weight=kto.desirable_weight, undesirable_weight=kto.undesirable_weight,
    )  # fmt: skip
    # TRL refuses a batch of one, so that row was doubled. It has no other row to estimate a baseline from.
    trainer.calculate_KL = len(rows) > 1
    return trl_loss(trainer, model)


def trl_rm(model, start, rows, config):
    chats = [
        {side: conversation(row, side) for side in ("chosen", "rejected")} | {"margin": row["margin"]} for row in rows
    ]
    centering = config.algorithm.center_rewards_coefficient
    return trl_loss(trl_trainer("Reward", model, chats, center_rewards_coefficient=centering), model)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """Another family and depth than the policy's."""
    return tiny.save_model(tmp_path_factory.mktemp("other"), "qwen3", seed=1, num_hidden_layers=4)


@pytest.mark.parametrize(
    "settings",
    [
        *in_each_layout("sigmoid"),
        *variant("ipo", loss_type="ipo", beta=0.5),
        *variant("hinge", loss_type="hinge"),
        case("label_smoothing", label_smoothing=0.2),
        case("rpo_alpha", rpo_alpha=0.3),
        case("rpo_alpha-dp2", rpo_alpha=0.3, **layout(dp=2)),
        case("reference_free", reference_free=True),
        thorough(case("lora-cp2", strict=True, **LORA_CP2)),
    ],
)
@pytest.mark.slow
def test_dpo_equals_trl(tmp_path, tiny_model, settings):
    trace, _ = train_and_compare(tmp_path, tiny_model(**SMALL), PAIRS, trl_dpo, recipe="dpo", **settings)
    assert all(len(pair.prefix) >= 9 for pair in trace.steps[0][0]), "a pair's prompt is computed once"


@pytest.mark.parametrize(
    "settings", [case("one"), case("lora", **LORA), thorough(case("interleaved", strict=True, **layout(pp=2, vpp=2)))]
)
@pytest.mark.slow
def test_dpo_against_another_reference_equals_trl(tmp_path, tiny_model, other_model, settings):
    trace, _ = train_and_compare(
        tmp_path, tiny_model(), PAIRS, trl_dpo, recipe="dpo", ref_model=other_model, **settings
    )
    assert abs(trace.column("loss")[0] - math.log(2)) > 1e-3


def test_dpo_metrics_equal_trl(tmp_path, tiny_model, other_model):
    source, rows = tiny_model(**SMALL), write(tmp_path / "rows.jsonl", PAIRS)
    trace = harness.train(tmp_path, source, recipe="dpo", dataset=rows, ref_model=other_model, train_iters=1)
    model, reference = parity.load(source), parity.load(other_model)
    trainer = trl_trainer("DPO", model, [asked(row) for row in PAIRS[:8]], {"ref_model": reference})
    trl_loss(trainer, model.eval())
    names = {"accuracy": "accuracies", "margin": "margins", "chosen_reward": "chosen", "rejected_reward": "rejected"}
    for ours, theirs in names.items():
        assert trace.column(ours) == pytest.approx(trainer._metrics["eval"][f"rewards/{theirs}"], abs=1e-5)


KTO = {"recipe": "kto", "desirable_weight": 0.7, "undesirable_weight": 1.5}


@pytest.mark.parametrize("settings", [*in_each_layout("kto"), thorough(case("lora-cp2", strict=True, **LORA_CP2))])
def test_kto_equals_trl(tmp_path, tiny_model, other_model, settings):
    reference = {} if "tuner_type" in settings else {"ref_model": other_model}
    trace, _ = train_and_compare(tmp_path, tiny_model(**SMALL), VERDICTS, trl_kto, **KTO, **reference, **settings)
    assert max(trace.column("kl") + trace.column("eval_kl")) > 0.01, "a baseline of zero proves little"


@pytest.mark.parametrize(("size", "labels"), [(3, [True, False, True]), (1, [True, False]), (3, [False])])
@pytest.mark.slow
def test_kto_with_an_odd_batch_or_one_label(tmp_path, tiny_model, other_model, size, labels):
    rows = [row | {"label": labels[i % len(labels)]} for i, row in enumerate(VERDICTS[:6])]
    settings = KTO | {"global_batch_size": size, "ref_model": other_model, "eval_iters": 0}
    trace = harness.train(tmp_path, tiny_model(**SMALL), dataset=write(tmp_path / "rows.jsonl", rows), **settings)
    parity.assert_matches(
        trace, lambda model, start, _, step: trl_kto(model, start, rows[(step - 1) * size :][:size], trace.config)
    )


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [([1, 2, 3], [(1, 3), (2, 1), (3, 2)]), ([1], []), ([1, 1], []), ([1, 2, 3, 1], [(2, 1), (3, 2), (1, 3)])],
)
def test_no_row_is_its_own_mismatch(rows, wanted):
    groups = [Group(np.array([row]), [Branch(np.array([row]), np.array([True]))]) for row in rows]
    assert [(group.prefix[0], group.branches[0].tokens[0]) for group in mismatched(groups)] == wanted


RM = {"recipe": "rm", "center_rewards_coefficient": 0.1}


@pytest.mark.parametrize(
    "settings",
    [
        *in_each_layout("rm"),
        case("uncentered", center_rewards_coefficient=0),
        thorough(case("lora-cp2", strict=True, **LORA_CP2)),
    ],
)
def test_reward_model_equals_trl(tmp_path, tiny_model, settings):
    source = tiny_model(**SMALL)
    train_and_compare(tmp_path, source, PAIRS, trl_rm, classifier(source), **RM | settings)


def retokenized(source, folder, template, pad, specials=True):
    """With another template and pad token. Without `specials`, only the stop token is special."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    tokenizer = tiny.tokenizer()
    if not specials:
        backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
        backend = type(tokenizer.backend_tokenizer).from_str(json.dumps(backend))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template, tokenizer.pad_token = template, pad
    tokenizer.save_pretrained(folder)
    return folder


ENDS_AT_STOP = tiny.TEMPLATE.replace("<|im_end|>\n", "<|im_end|>")
TOKENIZERS = {
    "newline-after-stop": (tiny.TEMPLATE, "<pad>"),
    "pad-is-stop": (ENDS_AT_STOP, "<|im_end|>"),
    "no-pad": (ENDS_AT_STOP, None),
    "stop-is-the-only-special-token": (ENDS_AT_STOP, None, False),
}


@pytest.mark.parametrize(
    ("tokenizer", "lora"), [*((name, {}) for name in TOKENIZERS), ("pad-is-stop", LORA)], ids=[*TOKENIZERS, "lora"]
)
@pytest.mark.slow
def test_an_exported_reward_model_gives_the_trainers_scores(tmp_path, tiny_model, tokenizer, lora):
    source = retokenized(tiny_model(**SMALL), tmp_path / "model", *TOKENIZERS[tokenizer])
    rows, validation = write(tmp_path / "rows.jsonl", PAIRS), write(tmp_path / "val.jsonl", PAIRS[:1])
    trace = harness.train(tmp_path, source, dataset=rows, val_dataset=validation, **RM, **lora)

    saved = transformers.AutoTokenizer.from_pretrained(trace.checkpoint)
    texts = [saved.apply_chat_template(conversation(PAIRS[0], s), tokenize=False) for s in ("chosen", "rejected")]
    scores = [trace.column(f"eval_{side}_reward")[-1] for side in ("chosen", "rejected")]
    assert_scores(trace.checkpoint, texts, scores, source if lora else None)
    assert_scores(export(trace.config.run.output_dir), texts, scores)
    if "only" not in tokenizer:  # servers read the very last token, whatever the pad token is
        assert saved(texts[0]).input_ids[-1] != saved.pad_token_id


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
@pytest.mark.slow
def test_a_trained_head_is_kept_and_a_new_one_is_reported(tmp_path, tiny_model, lora):
    rows = write(tmp_path / "rows.jsonl", PAIRS)
    first = harness.train(tmp_path / "first", tiny_model(**SMALL), dataset=rows, val_dataset=rows, **RM)
    second = harness.train(tmp_path / "second", first.checkpoint, dataset=rows, val_dataset=rows, **RM, **lora)

    assert abs(first.column("eval_margin")[-1] - first.column("eval_margin")[0]) > 0.01
    for name in ("eval_chosen_reward", "eval_margin", "eval_loss"):
        assert second.column(name)[0] == pytest.approx(first.column(name)[-1], abs=1e-6)
    harness.train(tmp_path / "first", tiny_model(**SMALL), dataset=rows, val_dataset=rows, **RM, train_iters=3)
    logs = [(trace.config.run.output_dir / "logs/controller.log").read_text() for trace in (first, second)]
    assert [log.count("has no score head") for log in logs] == [1, 0], "resuming loads the run's own head"
