import numpy as np
import pytest

from suite.losses.advantages import advantages_and_returns, group_advantages, token_rewards, whiten

NAN = float("nan")


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_plus_plus"])
@pytest.mark.parametrize("rewards", [np.full(8, 0.35, np.float32), [0.1] * 3, [NAN] * 4, [NAN, 3, NAN], [5]], ids=str)
def test_nothing_to_compare_gives_exactly_zero(rewards, estimator):
    for scale in ("group", "batch", "none"):
        assert group_advantages(np.array([rewards]), estimator, scale).tolist() == [[0] * len(rewards)]


@pytest.mark.parametrize(
    ("estimator", "scale", "want"),
    [
        ("grpo", "none", [[-1, 0, 0, 1], [-3, -3, 3, 3]]),
        ("grpo", "group", [[-1, 0, 0, 1], np.array([-3, -3, 3, 3]) / 12**0.5]),
        ("grpo", "batch", np.array([[-1, 0, 0, 1], [-3, -3, 3, 3]]) / np.std([1, 2, 3, 0, 0, 6, 6], ddof=1)),
        ("rloo", "none", [[1 - 2.5, 2 - 2, 0, 3 - 1.5], [-4, -4, 4, 4]]),
        ("reinforce_plus_plus", "batch", np.array([[-1, 0, 0, 1], [-3, -3, 3, 3]]) / (38 / 6) ** 0.5),
    ],
)
def test_estimators_leave_an_unscored_completion_out(estimator, scale, want):
    np.testing.assert_allclose(
        group_advantages(np.array([[1, 2, NAN, 3], [0, 0, 6, 6]]), estimator, scale), want, rtol=2e-4
    )


def test_gae_with_the_score_on_the_last_token():
    rewards = token_rewards(np.array([[2.0]]), kl=[np.array([1.0, 0.0, 2.0])], weight=0.5)
    assert rewards[0].tolist() == [-0.5, 0, 1]
    errors = [-0.5 + 0.9 * 2 - 1, 0.9 * 3 - 2, 1 - 3]
    want = [errors[0] + 0.45 * errors[1] + 0.45**2 * errors[2], errors[1] + 0.45 * errors[2], errors[2]]
    (advantages,), (returns,) = advantages_and_returns(rewards, [np.array([1.0, 2, 3])], gamma=0.9, lam=0.5)
    assert advantages == pytest.approx(want)
    assert returns == pytest.approx(np.add(want, [1, 2, 3]))


def test_a_completion_that_is_left_out_changes_nothing():
    rewards = token_rewards(np.array([[NAN]]), kl=[np.zeros(0)], weight=1)
    (nothing,), _ = advantages_and_returns(rewards, [np.zeros(0)], gamma=1, lam=1)
    assert [each.tolist() for each in whiten([np.array([1.0, 2]), nothing, np.array([3.0])])] == [
        pytest.approx([-1, 0]),
        [],
        pytest.approx([1]),
    ]
