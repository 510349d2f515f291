import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from suite.device import delta_rule
from suite.device.device import Device, simulation

CPU = Device(torch.device("cpu"), gpu=False)


def random_inputs(tokens):
    """Two key heads serve four value heads. Some tokens forget nearly everything, and others nothing."""
    torch.manual_seed(0)
    decay = -torch.randn(tokens, 4).mul(3).sub(3).exp()
    return [
        torch.randn(tokens, 2, 8),
        torch.randn(tokens, 2, 8),
        torch.randn(tokens, 4, 6),
        decay,
        torch.rand(tokens, 4),
    ]


def token_by_token(q, k, v, decay, beta, state):
    q, k = (x.repeat_interleave(2, dim=1) for x in (q, k))
    out, state = torch_recurrent_gated_delta_rule(
        *(x[None] for x in (q, k, v, decay, beta)),
        initial_state=state[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out[0], state


@pytest.mark.parametrize("lengths", [[130, 1, 64], [3, 129, 65]])
def test_the_plain_scan_gives_transformers_outputs_states_and_gradients(lengths):
    inputs = [x.requires_grad_() for x in [*random_inputs(sum(lengths)), torch.randn(3, 4, 8, 6)]]
    got = delta_rule.scan(*inputs, delta_rule.Runs.of(lengths, CPU))
    runs = [token_by_token(*run) for run in zip(*(x.split(lengths) for x in inputs[:5]), inputs[5], strict=True)]
    want = [torch.cat(parts) for parts in zip(*runs, strict=True)]
    probes = [torch.randn_like(x) for x in want]
    torch.testing.assert_close(
        [*got, *torch.autograd.grad(got, inputs, probes)], [*want, *torch.autograd.grad(want, inputs, probes)]
    )


def test_the_plain_scan_has_no_loop_over_the_runs():
    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            self.calls += 1
            return op(*args, **kwargs or {})

    def operations(lengths):
        inputs = [x.requires_grad_() for x in random_inputs(sum(lengths))]
        with Counter() as counter:
            delta_rule.scan(*inputs, None, delta_rule.Runs.of(lengths, CPU))[0].sum().backward()
        return counter.calls

    assert operations([5, 70, 66]) == operations([5, 70, 66] * 7)


def test_a_step_is_a_scan_of_one_token():
    inputs, states = random_inputs(3), torch.randn(3, 4, 8, 6)
    want = delta_rule.scan(*inputs, states, delta_rule.Runs.of([1, 1, 1], CPU))
    torch.testing.assert_close((delta_rule.step(*inputs, states), states), want)


def test_a_gpu_without_fla_core_says_so_and_goes_on(monkeypatch):
    said = []
    monkeypatch.setattr(delta_rule, "notify", said.append)
    monkeypatch.setattr(simulation, "gpu_branches", True)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    inputs = [x.bfloat16() for x in random_inputs(5)]
    delta_rule.fla_kernel.cache_clear()
    out, _ = delta_rule.scan(*inputs, None, delta_rule.Runs.of([5], CPU))
    delta_rule.fla_kernel.cache_clear()
    torch.testing.assert_close(out, token_by_token(*inputs, torch.zeros(4, 8, 6))[0])
    assert len(said) == 1 and "pip install fla-core" in said[0]
