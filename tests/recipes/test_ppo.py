import copy

import pytest
import torch
import transformers

from suite.common.errors import ConfigError
from tests.support import harness, parity, reward
from tests.support.harness import layout, train

slow = pytest.mark.slow
PAGED = dict(offload_model=True, offload_optimizer=True, sleep_level=1)


def adamw(model, lr):
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": harness.DECAY * decays}
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), eps=harness.EPS)


def values_of(critic, groups):
    states = [critic.model(ids[None]).last_hidden_state[0, :-1][scored[1:]] for ids, scored in parity.sequences(groups)]
    return [critic.score(each)[:, 0] for each in states]


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param({}, marks=pytest.mark.thorough, id="one"),
        pytest.param(layout(tp=2, pp=2), marks=slow, id="tp2-pp2"),
    ],
)
def test_ppo_equals_a_plain_implementation(tmp_path, tiny_model, ranks):
    """Two steps of two epochs, so that the second has a KL penalty and values, and both losses clip."""
    settings = dict(
        recipe="ppo", num_ppo_epochs=2, gamma=0.9, lam=0.8, kl_coef=0.2, critic_lr=0.005, cliprange_value=0.05
    )
    trace = train(tmp_path, tiny_model(), not ranks, critic_model=tiny_model("qwen2"), **settings, **ranks, **PAGED)
    policy = parity.load(tiny_model())
    start = copy.deepcopy(policy)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model("qwen2"), num_labels=1)
    critic.score.weight.data.zero_()
    optimizers = {"policy": adamw(policy, harness.LR), "critic": adamw(critic, 0.005)}

    for step, (groups, _) in enumerate(trace.steps, 1):
        with torch.no_grad():
            old, reference, values = (
                parity.logprobs(policy, groups, 0.7),
                parity.logprobs(start, groups, 0.7),
                values_of(critic, groups),
            )
        scores, gains = reward.varied([ids[scored].tolist() for ids, scored in parity.sequences(groups)]), []
        for own, other, value, score in zip(old, reference, values, scores, strict=True):
            earned = -0.2 * (own - other) + score * (torch.arange(len(own)) == len(own) - 1)
            errors = earned + 0.9 * torch.cat([value[1:], torch.zeros(1)]) - value
            gains += [
                sum(0.72**ahead * error for ahead, error in enumerate(errors[place:])) for place in range(len(own))
            ]
        gains, old, values = torch.stack(gains), torch.cat(old), torch.cat(values)
        returns, advantages = gains + values, (gains - gains.mean()) / gains.std()

        for epoch in range(2):
            ratio, new = (
                (torch.cat(parity.logprobs(policy, groups, 0.7)) - old).exp(),
                torch.cat(values_of(critic, groups)),
            )
            held = values + (new - values).clamp(-0.05, 0.05)
            losses = {
                "policy": torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean(),
                "critic": 0.1 * 0.5 * torch.max((new - returns) ** 2, (held - returns) ** 2).mean(),
            }
            for name, model in (("policy", policy), ("critic", critic)):
                optimizers[name].zero_grad()
                losses[name].backward()
                if epoch == 0:
                    assert trace.column("loss" if name == "policy" else "value_loss")[step - 1] == pytest.approx(
                        losses[name].item(), abs=1e-5
                    )
                    assert parity.gradient_differences(trace.gradients(step, name), model).abs().max() < 1e-5
                torch.nn.utils.clip_grad_norm_(model.parameters(), harness.CLIP)
                optimizers[name].step()

    assert parity.largest_difference(parity.read_weights(trace.checkpoint), parity.stored(policy)) < 1e-4
    assert parity.largest_difference(parity.read_weights(trace.checkpoint / "critic"), parity.stored(critic)) < 1e-4
    assert min(trace.column("clip_fraction")) > 0 < max(trace.column("value_clip_fraction"))
    for event in trace.events():
        assert not (event["parts"].get("weights") and event["parts"].get("critic weights")), "they take turns"


@pytest.mark.parametrize("settings", [{}, pytest.param(dict(tuner_type="lora"), marks=slow)], ids=str)
@pytest.mark.slow
def test_resuming_restores_the_critic_and_the_schedule(tmp_path, tiny_model, settings):
    common = dict(recipe="ppo", num_ppo_epochs=2, train_iters=3, save_steps=2, lr_decay_style="cosine", **settings)
    unbroken = train(tmp_path, tiny_model(), **common)
    columns = {name: unbroken.column(name) for name in ("loss", "value_loss", "lr", "kl")}
    weights = parity.read_weights(unbroken.checkpoint / "critic")
    (unbroken.checkpoint / "hetsuite.json").unlink()
    resumed = train(tmp_path, tiny_model(), **common)
    assert len(resumed.steps) == 1 and columns == {name: resumed.column(name) for name in columns}
    assert parity.largest_difference(parity.read_weights(resumed.checkpoint / "critic"), weights) == 0


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory, tiny_model):
    return train(tmp_path_factory.mktemp("rm"), tiny_model("qwen3", seed=1), recipe="rm", train_iters=1).checkpoint


@pytest.mark.parametrize(
    "settings",
    [
        dict(recipe="ppo", num_ppo_epochs=1, reward_funcs=None),
        pytest.param(
            dict(recipe="grpo", reward_weights=[0, 1], teacher={"gpus": 2, "pipeline_model_parallel_size": 2}),
            marks=slow,
        ),
    ],
    ids=["ppo", "grpo-own-pool"],
)
@pytest.mark.slow
def test_the_teacher_role_serves_a_model_from_the_rm_recipe(tmp_path, tiny_model, reward_model, settings):
    trace = train(tmp_path, tiny_model(), True, reward_model=reward_model, train_iters=1, **settings)
    model = parity.load(reward_model, transformers.AutoModelForSequenceClassification)
    tokenizer = transformers.AutoTokenizer.from_pretrained(reward_model)
    for row in trace.completions:
        chat = [*row["prompt"], {"role": "assistant", "content": row["completion"]}]
        score = model(**tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)).logits.item()
        assert row["reward"] == pytest.approx(score, abs=1e-5)


def test_a_reward_model_without_a_score_head_is_refused(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match="has no score.weight. Train one with `recipe: rm`"):
        train(tmp_path, tiny_model(), recipe="ppo", reward_model=tiny_model())
