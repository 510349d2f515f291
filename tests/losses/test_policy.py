import math

import pytest
import torch

from suite.losses.loss import Outputs
from suite.losses.policy import ClippedPolicyLoss, ClippedValueLoss, PolicyTargets, ValueTargets


def outputs(values):
    """Two sequences of three tokens."""
    return Outputs(values, torch.ones(6), torch.tensor([3, 3]), torch.tensor([0, 0, 0, 1, 1, 1]), torch.zeros(2), 1)


def test_clipping_and_kl_equal_a_hand_calculation():
    """Ratios of 1.5, 0.5 and 1.1, once with advantage 2 and once with -1; the range is 0.8 to 1.3."""
    old = torch.full((6,), -2.0)
    logprobs = (old + torch.tensor([1.5, 0.5, 1.1] * 2).log()).requires_grad_()
    targets = PolicyTargets(torch.tensor([2.0] * 3 + [-1.0] * 3), old + 0.25, old, logprobs.detach() + math.log(2))
    total, metrics = ClippedPolicyLoss(temperature=1, beta=0.1, low=0.8, high=1.3)(outputs(logprobs), targets)
    total.backward()

    kl = 2 - math.log(2) - 1
    assert total.item() == pytest.approx(-2 * (1.3 + 0.5 + 1.1) / 3 + (1.5 + 0.8 + 1.1) / 3 + 2 * 0.1 * kl)
    assert logprobs.grad.tolist() == pytest.approx([(slope - 0.1) / 3 for slope in (0, -1.0, -2.2, 1.5, 0, 1.1)])
    means = {name: value.item() / count for name, (value, count) in metrics.items()}
    assert means == pytest.approx({"clip_fraction": 2 / 6, "kl": kl, "logprob_gap": 0.25, "entropy": 1})


@pytest.mark.parametrize(
    ("correction", "weights"),
    [
        ("token_truncate", [2, 1, 0.125, 2, 2, 2]),
        ("token_mask", [0, 1, 0.125, 0, 0, 0]),
        ("sequence_truncate", [1, 1, 1, 2, 2, 2]),
        ("sequence_mask", [1, 1, 1, 0, 0, 0]),
    ],
)
def test_correction_for_the_samplers_log_probabilities(correction, weights):
    logprobs = torch.full((6,), -3.0, requires_grad=True)
    targets = PolicyTargets(torch.ones(6), sampler=logprobs.detach() - torch.tensor([8, 1, 0.125, 3, 3, 3]).log())
    loss = ClippedPolicyLoss(temperature=1, low=0.8, high=1.2, correction=correction, tokens=1)
    loss(outputs(logprobs), targets)[0].backward()
    assert (-logprobs.grad).tolist() == pytest.approx(weights)


def test_value_clipping_equals_a_hand_calculation():
    values = torch.tensor([0.1, 0.9, -0.9, 0.1, 0.9, -0.9], requires_grad=True)
    targets = ValueTargets(returns=torch.tensor([1.0] * 3 + [0.0] * 3), old=torch.zeros(6))
    total, _ = ClippedValueLoss(clip=0.2, weight=1)(outputs(values), targets)
    total.backward()
    assert total.item() == pytest.approx((0.81 + 0.64 + 3.61 + 0.01 + 0.81 + 0.81) / 2)
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.9, 0.1, 0.9, -0.9])
