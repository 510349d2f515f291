import json
import shutil

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from tests.support import parity
from tests.support.harness import layout, train, write_config

slow = pytest.mark.slow
TEACHER = dict(family="qwen3", seed=1, hidden_size=48, num_hidden_layers=4)


def trl_loss(model, start, trace, step):
    settings, teacher = trace.config.algorithm, parity.load(trace.config.algorithm.teacher_model)
    groups = trace.steps[step - 1][0]
    shared = min(model.config.vocab_size, teacher.config.vocab_size)
    student, target = (
        torch.cat([each(ids[None]).logits[0, :-1, :shared][scored[1:]] for ids, scored in parity.sequences(groups)])
        for each in (model, teacher)
    )
    labels = torch.cat([ids[scored] for ids, scored in parity.sequences(groups)])
    sft = (
        0
        if trace.column("on_policy")[step - 1]
        else settings.sft_alpha * torch.nn.functional.cross_entropy(student, labels)
    )
    if settings.gkd_logits_topk:
        target, kept = target.topk(settings.gkd_logits_topk)
        student = student.gather(1, kept)
    return GKDTrainer.generalized_jsd_loss(student, target.detach(), beta=settings.beta, temperature=0.7) + sft


@pytest.mark.parametrize(
    "ranks", [pytest.param({}, id="one"), pytest.param(layout(tp=2, pp=2), marks=slow, id="tp2-pp2")]
)
@pytest.mark.parametrize(
    "settings",
    [
        dict(beta=0, lmbda=0, sft_alpha=0.3, global_batch_size=32, max_tokens_per_microbatch=4096),  # several chunks
        dict(beta=1, lmbda=1),
        dict(beta=0.1, lmbda=0, seq_kd=True, gkd_logits_topk=60),
    ],
    ids=["forward-sft", "reverse-on-policy", "jsd-teacher-samples-top-k"],
)
def test_gkd_equals_trl(tmp_path, tiny_model, settings, ranks):
    trace = train(tmp_path, tiny_model(), recipe="gkd", teacher_model=tiny_model(**TEACHER), **settings, **ranks)
    parity.assert_matches(trace, trl_loss)
    assert ("rollout" in trace.config.pools[0].roles) == bool(settings["lmbda"])


PLACEMENTS = {
    "together": {},
    "apart": dict(rollout={"gpus": 1}, teacher={"gpus": 1}),
    "train+rollout": dict(teacher={"gpus": 2}, transport="gloo"),
    "train+teacher": dict(rollout={"gpus": 1}),
    "rollout+teacher": dict(
        rollout={"gpus": 2}, teacher={"gpus": 2}, colocate_groups=[["rollout", "teacher"]], sleep_level=2
    ),
    "teacher-tp2-student-pp2": layout(pp=2)
    | dict(teacher={"gpus": 2, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 1}),
    "cp2-dp2": layout(cp=2, dp=2, max_tokens_per_inference_batch=4096),
}
MARKS = {"together": [], "apart": [slow], "teacher-tp2-student-pp2": [slow]}  # CI runs these
MIXED = dict(recipe="gkd", lmbda=0.5, train_iters=3, split_dataset_ratio=0.2, offload_teacher_model=True)


@pytest.fixture(scope="module")
def together(tmp_path_factory, tiny_model):
    trace = train(tmp_path_factory.mktemp("together"), tiny_model(), teacher_model=tiny_model(**TEACHER), **MIXED)
    assert set(trace.column("on_policy")) == {0, 1}
    parity.assert_matches(trace, trl_loss)
    return trace


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, [slow, pytest.mark.thorough])) for name in PLACEMENTS]
)
@pytest.mark.slow
def test_every_placement_gives_the_same_losses_under_the_strict_check(tmp_path, tiny_model, together, name):
    trace = train(tmp_path, tiny_model(), True, teacher_model=tiny_model(**TEACHER), **MIXED | PLACEMENTS[name])
    assert trace.completions == together.completions
    for column in ("loss", "grad_norm", "eval_divergence"):
        assert trace.column(column) == pytest.approx(together.column(column), abs=1e-5)
    assert trace.column("eval_divergence")[1] < trace.column("eval_divergence")[0]
    for event in trace.events(f"{trace.config.pool('teacher').name}-0"):
        if event["moment"] in ("generate", "backward", "after teacher"):
            assert bool(event["parts"]["teacher weights"]) == (event["moment"] == "after teacher")
        if event["moment"] == "after teacher" and not trace.config.pool("teacher").roles[1:]:
            assert event["live"] - sum(event["parts"].values()) < 4000, "the hidden states wait on the host"


@slow
@pytest.mark.parametrize(("student", "teacher"), [(128, 101), pytest.param(101, 128, marks=pytest.mark.thorough)])
def test_embedding_tables_of_different_size_meet_on_the_shared_tokens(tmp_path, tiny_model, student, teacher):
    settings = layout(tp=2) | dict(recipe="gkd", lmbda=1, tuner_type="lora" if student < teacher else "full")
    trace = train(
        tmp_path,
        tiny_model("qwen2", vocab_size=student),
        teacher_model=tiny_model("mixtral", vocab_size=teacher),
        **settings,
    )
    parity.assert_matches(trace, trl_loss)


def test_the_teachers_samples_are_its_own(tmp_path, tiny_model):
    common = dict(recipe="gkd", train_iters=1, teacher_model=tiny_model(**TEACHER))
    by_teacher = train(tmp_path / "a", tiny_model(), lmbda=0, seq_kd=True, **common).completions
    assert by_teacher == train(tmp_path / "b", tiny_model(**TEACHER), lmbda=1, **common).completions


def test_another_tokenizer_is_refused_before_anything_starts(tmp_path, tiny_model):
    teacher = shutil.copytree(tiny_model(), tmp_path / "teacher")
    fields = json.loads((teacher / "tokenizer.json").read_text())
    vocab = fields["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(fields))
    with pytest.raises(ConfigError, match="`teacher_model` has another tokenizer than `model`: id 13 is 'b', not 'a'"):
        load_checked(write_config(tmp_path, tiny_model(), recipe="gkd", teacher={"model": teacher}), ())


@slow
def test_a_dense_teacher_in_its_own_pool_beside_an_expert_parallel_student(tmp_path, tiny_model):
    settings = layout(dp=2, ep=2) | dict(recipe="gkd", lmbda=0, teacher={"model": tiny_model(**TEACHER), "gpus": 1})
    parity.assert_matches(train(tmp_path, tiny_model("mixtral"), **settings), trl_loss)


@pytest.mark.slow
def test_a_tensor_parallel_group_holds_one_copy_of_the_teachers_states(tmp_path, tiny_model):
    teacher = {"model": tiny_model(**TEACHER), "gpus": 1, "tensor_model_parallel_size": 1}
    trace = train(tmp_path, tiny_model(), recipe="gkd", lmbda=0, teacher=teacher, train_iters=1, **layout(tp=2))
    held = [max(event["states"] for event in trace.events(f"train-{rank}")) for rank in range(2)]
    assert held == [trace.column("tokens")[0] * parity.load(teacher["model"]).config.hidden_size * 4, 0]
