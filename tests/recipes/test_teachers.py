"""Several teachers, of which each row names one."""

import json

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

from suite.batch.groups import Example
from suite.client import teachers
from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from tests.client.test_lag import load
from tests.recipes.test_gkd import TEACHER
from tests.support import harness, parity, tiny, vllm_env
from tests.support.harness import layout, read_lines, train, write_config

NAMES = ["math", "math", "code", "math", "code"]


def rows_for(folder, recipe):
    rows = read_lines(tiny.write_rows(folder / "taught.jsonl", recipe))
    lines = [json.dumps(row | {"teacher": NAMES[number % 5]}) + "\n" for number, row in enumerate(rows)]
    (folder / "taught.jsonl").write_text("".join(lines))
    return folder / "taught.jsonl"


def two_teachers(tiny_model, math=None, code=None):
    blocks = {"math": (tiny_model(**TEACHER), math), "code": (tiny_model("qwen3", seed=2, hidden_size=48), code)}
    return {name: {"model": str(model)} | (block or {}) for name, (model, block) in blocks.items()}


def teacher_of(trace, step, number):
    rows = trace.config.rows_per_step
    return parity.load(trace.config.algorithm.teacher_models[NAMES[((step - 1) * rows + number) % 16 % 5]])


def plain_gkd(model, start, trace, step):
    student, target = [], []
    for number, group in enumerate(trace.steps[step - 1][0]):
        ((ids, scored),) = parity.sequences([group])
        for logits, each in ((student, model), (target, teacher_of(trace, step, number))):
            logits.append(each(ids[None]).logits[0, :-1, : tiny.VOCAB][scored[1:]])
    return GKDTrainer.generalized_jsd_loss(torch.cat(student), torch.cat(target).detach(), beta=0.5, temperature=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocks", "settings"),
    [
        pytest.param({"code": {"gpus": 1}}, dict(lmbda=0, seq_kd=True), id="one-apart-sampling"),
        pytest.param({}, dict(lmbda=0.5, teacher={"gpus": 1}), id="sharing-a-pool"),
        pytest.param(
            {
                "math": {"gpus": 2, "tensor_model_parallel_size": 2},
                "code": {"gpus": 1, "tensor_model_parallel_size": 1},
            },
            layout(tp=2, dp=2, lmbda=0),
            id="each-its-own",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_gkd_equals_a_plain_implementation(tmp_path, tiny_model, blocks, settings):
    teachers, rows = two_teachers(tiny_model, **blocks), rows_for(tmp_path, "gkd")
    parity.assert_matches(
        train(tmp_path, tiny_model(), recipe="gkd", teachers=teachers, dataset=rows, **settings), plain_gkd
    )


@pytest.mark.slow
def test_grpos_teacher_term_equals_a_plain_implementation(tmp_path, tiny_model):
    def plain(model, start, trace, step):
        losses = []
        for number, group in enumerate(trace.steps[step - 1][0]):
            teacher = teacher_of(trace, step, number)
            teacher.resize_token_embeddings(tiny.VOCAB)
            for own, taught in zip(*(parity.logprobs(each, [group], 0.7) for each in (model, teacher)), strict=True):
                losses.append(-((own - own.detach()).exp() * (taught - own).detach()).mean())
        return torch.stack(losses).mean()

    settings = dict(recipe="grpo", beta=0, reward_funcs=None, teachers=two_teachers(tiny_model))
    parity.assert_matches(train(tmp_path, tiny_model(), dataset=rows_for(tmp_path, "grpo"), **settings), plain)


def test_a_row_must_name_one(tmp_path, tiny_model):
    from suite.controller.inputs import read_inputs

    config, _ = load_checked(write_config(tmp_path, tiny_model(), recipe="gkd", teachers=two_teachers(tiny_model)), ())
    with pytest.raises(ConfigError, match=r"rows.jsonl:1 has no `teacher`. Give it one of code, math"):
        read_inputs(config)


def test_placement(tmp_path):
    teachers = {"a": "x/a", "b": {"model": "x/b", "gpus": 2}, "c": {"model": "x/c"}, "d": {"model": "x/d"}}
    config = load(tmp_path, teachers=teachers, teacher={"gpus": 4}, colocate_groups=[["teacher.b", "teacher.c"]])
    found = [(pool.gpus, config.teachers_in(pool)) for pool in config.pools]
    assert found == [(1, []), (4, ["teacher.a", "teacher.d"]), (2, ["teacher.b", "teacher.c"])]
    assert config.resolved()["teachers"]["b"].items() >= {"model": "x/b", "gpus": 2}.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(teachers=["a/b"]), "takes a block for each name"),
        (dict(teachers={"a b": "a/b"}), "a name of letters"),
        (dict(teachers={"a": {"gpus": 1}}), "`teachers.a` names no model"),
        (dict(teachers={"a": "a/b"}, teacher_model="a/c"), "are both set"),
        (dict(teachers={"a": {"model": "a/b", "tensor_model_parallel_size": 2}}), "Give it `gpus`"),
        (dict(teachers={"a": "a/b"}, recipe="ppo"), "`teachers` is a key of grpo, gkd"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, **settings)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.vllm
def test_a_teacher_that_samples_may_span_gpus(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(harness, "forking_launcher", lambda config, folder, *_: vllm_env.launcher_for(config, folder))
    folder = tiny_model("qwen3", seed=2, head_dim=32)
    teacher = {"model": str(folder), "gpus": 2, "tensor_model_parallel_size": 2, "seq_kd_tensor_parallel_size": 2}
    trace = train(tmp_path, tiny_model(), recipe="gkd", lmbda=0, seq_kd=True, teacher=teacher, top_k=1, train_iters=1)
    model = parity.load(folder)
    for group in trace.steps[0][0]:
        ((ids, scored),) = parity.sequences([group])
        assert scored.any() and torch.equal(model(ids[None]).logits[0, :-1].argmax(-1)[scored[1:]], ids[scored])


@pytest.mark.parametrize("columns", [{}, {"teacher": None}, {"teacher": " "}])
def test_a_row_need_not_name_the_only_one(columns):
    assert teachers.teacher_of(Example("rows:1", None, columns=columns), ["math"]) == "teacher.math"
