"""The check of the fast kernels, and with it the compiled functions through the real Inductor."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from suite.common.errors import RunError
from suite.device import delta_rule, kernels
from suite.device.device import Device
from suite.engine import kernel_check
from suite.hosted.trace import trace
from suite.models.families import read_architecture
from tests.support import gpu_branches, hosted
from tests.support.harness import ROOT

CPU = Device(torch.device("cpu"), gpu=False)
# How often a kernel reads one 16-bit value for a whole row: an expert's weight, or a label's logit.
READ_ONE_OF_A_ROW = {
    "_weighted_swiglu": 1,
    "_weighted_swiglu_backward": 2,
    "weighted_swiglu_again": 2,
    "_clamped_swiglu": 1,
    "_clamped_swiglu_backward": 1,
    "_write_token": 1,
    "_softmax_sums": 1,
    "_gradient_at_labels": 1,
}


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def test_the_start_up_check_accepts_right_kernels_and_stops_wrong_ones(monkeypatch, tiny_model):
    model, varlen_attn = read_architecture(tiny_model("mixtral")), kernels.varlen_attn

    def ignores_the_window(*arguments, window_size, **options):
        return varlen_attn(*arguments, window_size=(-1, 0), **options)

    with gpu_branches.simulated() as ran:
        kernel_check.check_kernels(CPU, torch.bfloat16, model)
        assert set(ran) == {"_flash_attention_forward", "_flash_attention_backward", "bmm.dtype", "_grouped_mm"}
        monkeypatch.setattr(kernels, "varlen_attn", ignores_the_window)
        with pytest.raises(RunError, match="flash_attention differs from its plain version"):
            kernel_check.check_kernels(CPU, torch.bfloat16, model)


@pytest.mark.slow
def test_it_also_compares_sinks_and_fla_cores_delta_rule(monkeypatch):
    two_layers = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    model = trace(hosted.config("qwen3_5_text", **two_layers).to_dict())
    with gpu_branches.simulated() as ran, monkeypatch.context() as patch:
        kernel_check.check_kernels(CPU, torch.bfloat16, model)
        assert ran.count("_flash_attention_backward") == 4 and ran.count("chunk_gated_delta_rule") == 1
        right = delta_rule.fla_kernel()

        def reads_states_transposed(*arguments, initial_state, **options):
            return right(*arguments, initial_state=initial_state.mT, **options)

        patch.setattr(delta_rule, "fla_kernel", lambda: reads_states_transposed)
        with pytest.raises(RunError, match=r"fla_scan differs from its plain version.*another version of fla-core"):
            kernel_check.check_kernels(CPU, torch.bfloat16, model)


def test_a_cpu_has_no_kernels_to_check():
    assert kernel_check.check_all_kernels(CPU) == {}


def test_every_compiled_function_is_checked():
    checked = {each.fast for each in kernel_check.compiled_kernels(CPU)}
    assert checked == gpu_branches.compiled_functions(everything=True)


@pytest.mark.slow
def test_a_miscompiled_function_is_caught():
    def adds_no_sine(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.addcmul):
            node.update_kwarg("value", 0)
        graph.recompile()
        return graph

    with gpu_branches.simulated(backend=adds_no_sine), pytest.raises(RunError, match="compiled rotated differs"):
        kernel_check.check_all_kernels(CPU)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variations",
    [
        pytest.param([dict(tokens=41), dict(tokens=9)], id="lengths"),
        pytest.param(
            [dict(tokens=41, eps=0.5, direction=-1, temperature=0.9), dict(tokens=9, temperature=1.0)],
            id="scalars",
            marks=pytest.mark.thorough,  # each new scalar is compiled anew
        ),
    ],
)
def test_inductors_code_stays_right_while_lengths_and_scalars_change(variations):
    """Through its C++ backend. A kernel that was wrongly used again would give the first call's result."""
    with gpu_branches.simulated(backend="inductor") as ran:
        errors = kernel_check.check_all_kernels(CPU)
        for changes in variations:
            for each in kernel_check.compiled_kernels(CPU, **changes):
                errors[f"{each.plain.__name__} {changes}"] = each.error()
    print(errors)
    assert all(error < 0.005 for error in errors.values()), errors
    assert sum(name.startswith("compiled") for name in ran) == 3 * len(gpu_branches.compiled_functions(everything=True))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton comes only with torch's CUDA build")
def test_the_compiled_functions_build_for_an_h100_with_vector_loads_and_for_all_lengths(tmp_path):
    command = [sys.executable, "-m", "tests.support.sm90", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    built = json.loads((tmp_path / "built.json").read_text())
    assert built.keys() == {function.plain.__name__ for function in gpu_branches.compiled_functions(everything=True)}
    for name, found in built.items():
        assert found["kernels"] and all(kernel["bytes"] for kernel in found["kernels"]), name
        assert not found["recompiling_lengths"], name
        if name in ("store_tokens", "merge_pages"):  # the sampler's count of kernels takes each for one
            assert len(found["kernels"]) == 1
        if name != "_gradient_at_labels":  # it reads one logit of each row
            assert found["kernels"][0]["vector_loads"], name
        scalar_loads = max(kernel["scalar_16_bit_loads"] for kernel in found["kernels"])
        assert scalar_loads <= 8 * READ_ONE_OF_A_ROW.get(name, 0), name  # a thread takes eight elements
    for name in ("_into_gradient", "_into_divergence_gradient", "_add_where_used", "store_tokens"):
        assert "= empty_strided_cuda(" not in (tmp_path / f"{name}.txt").read_text()  # they work in place
