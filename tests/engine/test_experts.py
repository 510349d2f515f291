import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from suite.batch.groups import Branch, Group
from suite.client.models import Policy
from tests.support import collectives, nccl_replay, parity
from tests.support.harness import layout, train

slow, thorough = pytest.mark.slow, pytest.mark.thorough
SPLIT_ROW = layout(tp=2, cp=2, ep=2, recompute_granularity="full")


@pytest.mark.parametrize(
    ("settings", "strict"),
    [
        pytest.param(layout(), False, id="plain-one", marks=thorough),
        pytest.param(layout(), True, id="strict-one"),
        pytest.param(SPLIT_ROW, False, id="plain-tp2-cp2-ep2", marks=slow),
        pytest.param(SPLIT_ROW, True, id="strict-tp2-cp2-ep2", marks=[slow, thorough]),
        pytest.param(layout(pp=2, dp=2, ep=2), False, id="plain-pp2-ep2", marks=slow),
        pytest.param(layout(pp=2, dp=2, ep=2), True, id="strict-pp2-ep2", marks=[slow, thorough]),
    ],
)
def test_the_auxiliary_loss_equals_transformers_for_each_layer_and_microbatch(tmp_path, tiny_model, settings, strict):
    trace = train(tmp_path, tiny_model("mixtral"), strict, moe_aux_loss_coeff=0.3, micro_batch_size=1, **settings)

    def loss(model, start, trace, step):
        fed = [ids[:-1] for ids, _ in parity.sequences(trace.steps[step - 1][0])]
        balance = sum(
            load_balancing_loss_func((logits,), 4, 2)
            / 2
            * len(ids)
            / sum(map(len, fed))  # transformers does not divide by k
            for ids in fed
            for logits in model(ids[None], output_router_logits=True).router_logits
        )
        assert trace.column("aux_loss")[step - 1] == pytest.approx(0.3 * balance.item(), abs=1e-5)
        return parity.sft_loss(model, start, trace, step) + 0.3 * (balance - balance.detach())  # `loss` leaves it out

    parity.assert_matches(trace, loss)


@slow
@pytest.mark.parametrize(
    ("settings", "strict"),
    [
        pytest.param(layout(dp=2, ep=2), True, id="strict-ep2"),
        pytest.param(layout(pp=2, dp=2, ep=2, overlap_param_gather=True), False, id="pp2-ep2", marks=thorough),
        pytest.param(layout(tp=2, dp=2, ep=4, recompute_granularity="full"), False, id="tp2-ep4", marks=thorough),
        pytest.param(layout(dp=2, ep=2, tuner_type="lora", lora_rank=4), False, id="lora", marks=thorough),
    ],
)
def test_tokens_with_more_experts_than_there_are_ranks_are_gathered(tmp_path, tiny_model, settings, strict):
    model = tiny_model("qwen3_moe", num_experts=8, num_experts_per_tok=5, norm_topk_prob=True, num_hidden_layers=2)
    trace = train(tmp_path, model, strict, probes=[collectives.PROBE], **settings)
    parity.assert_matches(trace)
    nccl_replay.check(trace)


def test_the_sampler_reports_the_experts_that_transformers_chooses(tmp_path, tiny_model):
    groups, _ = train(tmp_path, tiny_model("qwen3_moe"), recipe="grpo", train_iters=1).steps[0]
    model = parity.load(tiny_model("qwen3_moe"))
    routing = [np.concatenate([group.experts, branch.experts]) for group in groups for branch in group.branches]
    for (ids, _), reported in zip(parity.sequences(groups), routing, strict=True):
        logits = torch.stack(model(ids[None, :-1], output_router_logits=True).router_logits, dim=1)
        assert reported.tolist() == logits.topk(2).indices.tolist()


@pytest.mark.parametrize(
    "settings", [layout(), pytest.param(layout(tp=2, pp=2, ep=2, recompute_granularity="full"), marks=slow)]
)
def test_training_uses_the_replayed_experts_even_where_the_router_disagrees(
    tmp_path, tiny_model, monkeypatch, settings
):
    def forced(tokens):
        """Experts that follow from the token and the layer."""
        first = np.asarray(tokens)[:, None] + np.arange(5)
        return (np.stack([first, first + 1], axis=-1) % 4).astype(np.int16)

    def with_forced_experts(policy, groups, loss):
        groups = [
            Group(g.prefix, [Branch(b.tokens, b.scored, forced(b.tokens[:-1])) for b in g.branches], forced(g.prefix))
            for g in groups
        ]
        return original(policy, groups, loss)

    original = Policy.train_step
    monkeypatch.setattr(Policy, "train_step", with_forced_experts)
    trace = train(tmp_path, tiny_model("mixtral"), **settings)

    def loss(model, start, trace, step):
        current, hooks = [], []

        def route(layer):
            def hook(module, inputs, output):
                chosen = torch.from_numpy(forced(current[-1])[:, layer]).long()
                weights = output[0].softmax(-1).gather(1, chosen)
                return output[0], weights / weights.sum(-1, keepdim=True), chosen

            return hook

        hooks.append(model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: current.append(inputs[0][0])))
        hooks += [
            layer.mlp.gate.register_forward_hook(route(number)) for number, layer in enumerate(model.model.layers)
        ]
        value = parity.sft_loss(model, start, trace, step)
        for hook in hooks:
            hook.remove()
        assert abs(value - parity.sft_loss(model, start, trace, step)) > 1e-3
        return value

    parity.assert_matches(trace, loss)
