"""What models do to their logits after the head's product: a bias, a scale and a soft cap."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from suite.engine import divergence, vocabulary
from suite.models.verdict import LogitTransform
from tests.engine.test_pointwise import ALONE
from tests.recipes import test_gkd, test_reranker
from tests.support import parity
from tests.support.harness import layout, train
from tests.support.references import train_and_compare

SIZE, TOKENS, TEMPERATURE = 20, 7, 0.7
TRANSFORMS = [LogitTransform(scale=0.3), LogitTransform(softcap=2.0), LogitTransform(0.5, 1.5, "bias")]
MODELS = {
    "capped": dict(family="gemma2", final_logit_softcapping=1.0, num_hidden_layers=2),  # a large cap does little
    "scaled": dict(family="granite", logits_scaling=2.0, num_hidden_layers=2),
    "biased": dict(family="phimoe", lm_head_bias=True, sliding_window=None, num_hidden_layers=2),
}


def head(transform, seed):
    """Hidden states, a weight with a row of padding, a bias or None, and the log-probabilities by autograd."""
    torch.manual_seed(seed)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(TOKENS, 8), (21, 8), (21,)])
    weight.main_grad = torch.zeros_like(weight)
    bias = bias if transform.bias_name else None
    logits = F.linear(hidden, weight, bias)[:, :SIZE] * transform.scale
    if transform.softcap:
        logits = transform.softcap * torch.tanh(logits / transform.softcap)
    return hidden, weight, bias, (logits / TEMPERATURE).log_softmax(-1)


def assert_same_gradients(got, want, hidden, weight, bias):
    others = [hidden] if bias is None else [hidden, bias]
    found = [*torch.autograd.grad(got, others), weight.main_grad]
    torch.testing.assert_close(found, list(torch.autograd.grad(want, [*others, weight])))


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
def test_log_probabilities_and_entropy_equal_autograd(transform, fused, with_entropy):
    hidden, weight, bias, logprobs = head(transform, 0)
    labels, factors = torch.randint(SIZE, (TOKENS,)), torch.randn(TOKENS, 2)
    shard = vocabulary.VocabShard(SIZE, TEMPERATURE, 3, ALONE, transform)
    loss_grad = vocabulary.FusedLossGrad(lambda _: factors, None) if fused else None
    got = vocabulary.LogProbs.apply(hidden, weight, labels, shard, loss_grad, bias, with_entropy)
    want = torch.stack([logprobs[range(TOKENS), labels], -(logprobs.exp() * logprobs).sum(-1)], dim=1)
    torch.testing.assert_close(got, want)
    counted = factors * torch.tensor([1, with_entropy])
    assert_same_gradients((got * factors).sum(), (want * counted).sum(), hidden, weight, bias)


@pytest.mark.parametrize(("own", "teachers"), list(itertools.permutations(TRANSFORMS, 2)), ids=str)
def test_the_teacher_has_a_transform_of_its_own(own, teachers):
    hidden, weight, bias, logprobs = head(own, 0)
    with torch.no_grad():
        teacher_hidden, teacher_weight, teacher_bias, target = head(teachers, 1)
    then = vocabulary.TeacherLogits(teachers, teacher_bias)
    teacher = vocabulary.DistillTarget(teacher_hidden, teacher_weight, 1.0, None, then)
    shard = vocabulary.VocabShard(SIZE, TEMPERATURE, 3, ALONE, own)
    got = divergence.Divergence.apply(hidden, weight, teacher, shard, bias)
    want = (logprobs.exp() * (logprobs - target)).sum(-1)
    torch.testing.assert_close(got, want)
    assert_same_gradients(got.sum(), want.sum(), hidden, weight, bias)


@pytest.mark.parametrize("top_k", [None, 5])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("fused", [False, True])
def test_the_divergence_equals_autograd_and_forms_the_logits_once_if_it_knows_the_loss(monkeypatch, fused, beta, top_k):
    transform = TRANSFORMS[2]
    hidden, weight, bias, own = head(transform, 0)
    with torch.no_grad():
        teacher_hidden, teacher_weight, _, target = head(LogitTransform(), 1)
    formed, logits = [], vocabulary.VocabShard.logits
    monkeypatch.setattr(vocabulary.VocabShard, "logits", lambda *given: formed.append(len(given[1])) or logits(*given))
    teacher = vocabulary.DistillTarget(teacher_hidden, teacher_weight, beta, top_k)
    shard = vocabulary.VocabShard(SIZE, TEMPERATURE, 3, ALONE, transform)
    got = divergence.Divergence.apply(hidden, weight, teacher, shard, bias, (lambda x: 2 * x) if fused else None)

    likely = target.topk(top_k or SIZE).indices
    p, q = (x.gather(1, likely).softmax(-1) for x in (target, own))
    want = {0.0: kl(p, q), 1.0: kl(q, p)}.get(beta)
    if want is None:
        mixture = beta * p + (1 - beta) * q
        want = beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)
    torch.testing.assert_close(got, want)
    assert_same_gradients(got.square().sum(), want.square().sum(), hidden, weight, bias)
    assert sum(formed) == 2 * TOKENS * (1 if fused else 2)


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["capped", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("scaled", "biased"))]
)
def test_sft_equals_transformers(tmp_path, tiny_model, name):
    parity.assert_matches(train(tmp_path, tiny_model(**MODELS[name]), True, **layout(tp=2, overlap_grad_reduce=True)))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(("student", "teacher"), [("capped", "biased"), ("biased", "scaled")])
def test_gkd_equals_trl(tmp_path, tiny_model, student, teacher):
    settings = layout(tp=2) | dict(recipe="gkd", beta=0.3, lmbda=0, sft_alpha=0.3, gkd_logits_topk=60)
    trace = train(tmp_path, tiny_model(**MODELS[student]), teacher_model=tiny_model(**MODELS[teacher]), **settings)
    parity.assert_matches(trace, test_gkd.trl_loss)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_generative_reranker_equals_sentence_transformers(tmp_path, tiny_model, name):
    settings = layout(tp=2, recipe="generative_reranker") | test_reranker.SETTINGS | test_reranker.GENERATIVE
    train_and_compare(tmp_path, tiny_model(**MODELS[name]), test_reranker.ROWS, test_reranker.reference, **settings)
