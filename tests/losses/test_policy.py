import math

import pytest
import torch

from suite.losses.loss import Outputs
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets


def test_clipping_and_kl_equal_a_hand_calculation():
    """Ratios of 1.5, 0.5 and 1.1, once with advantage 2 and once with -1; the range is 0.8 to 1.3."""
    old = torch.full((6,), -2.0)
    logprobs = (old + torch.tensor([1.5, 0.5, 1.1] * 2).log()).requires_grad_()
    outputs = Outputs(
        logprobs, torch.ones(6), torch.tensor([3, 3]), torch.tensor([0, 0, 0, 1, 1, 1]), torch.zeros(2), 1
    )
    targets = PolicyTargets(
        torch.tensor([2.0, -1.0]),
        sampler=logprobs.detach() + 0.25,
        reference=logprobs.detach() + math.log(2),
        old=old,
    )
    total, metrics = ClippedPolicyLoss(1.0, beta=0.1, epsilon_low=0.2, epsilon_high=0.3)(outputs, targets)
    total.backward()

    kl = 2 - math.log(2) - 1
    assert total.item() == pytest.approx(-2 * (1.3 + 0.5 + 1.1) / 3 + (1.5 + 0.8 + 1.1) / 3 + 2 * 0.1 * kl)
    assert logprobs.grad.tolist() == pytest.approx([(slope - 0.1) / 3 for slope in (0, -1.0, -2.2, 1.5, 0, 1.1)])
    means = {name: value.item() / count for name, (value, count) in metrics.items()}
    assert means == pytest.approx({"clip_fraction": 2 / 6, "kl": kl, "logprob_gap": 0.25, "entropy": 1})
