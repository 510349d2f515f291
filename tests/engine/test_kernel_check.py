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
def test_inductors_code_stays_right_while_lengths_and_scalars_change():
    """Through its C++ backend. A scalar that was built into a kernel would give the first call's result again."""
    with gpu_branches.simulated(backend="inductor") as ran:
        errors = kernel_check.check_all_kernels(CPU)
        for changes in (dict(tokens=41, eps=0.5, direction=-1, temperature=0.9), dict(tokens=9, temperature=1.0)):
            for each in kernel_check.compiled_kernels(CPU, **changes):
                errors[f"{each.plain.__name__} {changes}"] = each.error()
    print(errors)
    assert all(error < 0.005 for error in errors.values()), errors
    assert sum(name.startswith("compiled") for name in ran) == 3 * len(gpu_branches.compiled_functions(everything=True))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton comes only with torch's CUDA build")
def test_the_compiled_functions_build_for_an_h100(tmp_path):
    command = [sys.executable, "-m", "tests.support.sm90", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    built = json.loads((tmp_path / "built.json").read_text())
    assert built.keys() == {function.plain.__name__ for function in gpu_branches.compiled_functions(everything=True)}
    assert all(sizes and min(sizes) > 0 for sizes in built.values()), built
