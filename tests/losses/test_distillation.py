import math

import pytest
import torch

from suite.losses.distillation import divergence_terms

STUDENT, TEACHER = [0.7, 0.2, 0.1], [0.1, 0.3, 0.6]


def kl(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


def jsd(beta):
    mixture = [beta * t + (1 - beta) * s for s, t in zip(STUDENT, TEACHER, strict=True)]
    return beta * kl(TEACHER, mixture) + (1 - beta) * kl(STUDENT, mixture)


@pytest.mark.parametrize(
    ("beta", "want"), [(0, kl(TEACHER, STUDENT)), (0.1, jsd(0.1)), (0.5, jsd(0.5)), (1, kl(STUDENT, TEACHER))]
)
def test_the_divergence_equals_a_hand_calculation(beta, want):
    terms, _ = divergence_terms(torch.tensor(STUDENT).log(), torch.tensor(TEACHER).log(), beta)
    assert terms.sum().item() == pytest.approx(want, rel=1e-5)
