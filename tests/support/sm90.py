"""Build every compiled function for an H100, without one: `python -m tests.support.sm90 FOLDER`. It needs Triton.

Inductor traces fake CUDA tensors of Qwen3-8B's sizes and writes Triton source, which is compiled ahead of time.
FOLDER/built.json gets each function's kernels with their loads, and the lengths that would make it compile again.
Nothing runs, so this says nothing about values or speed.
"""

import json
import os
import re
import runpy
import sys
import types
from pathlib import Path

import torch
import torch._inductor.compile_fx
import torch._inductor.scheduler
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from suite.device import decoding, delta_rule, expert_gates, expert_rows, kernels, norm_and_gate, rotation
from suite.device.compiled import INDUCTOR_OPTIONS, OPTIONS, of_any_length, with_known_strides
from suite.engine import divergence, pointwise, vocabulary

TARGET = GPUTarget("cuda", 90, 32)
H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", gcnArchName="H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    total_memory=80 << 30, L2_cache_size=50 << 20, shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
)  # fmt: skip
# On a GPU these are tuned at the first launch. They are among Inductor's candidates for each kind of kernel.
BLOCKS = {
    "pointwise": {"XBLOCK": 1024},
    "tiled": {"XBLOCK": 64, "YBLOCK": 64},
    "persistent_reduction": {"XBLOCK": 8, "RSPLIT_SIZE": 16, "NUM_STAGES": 1},
    "reduction": {"XBLOCK": 1, "R0_BLOCK": 1024},
    "columns": {"XBLOCK": 64, "R0_BLOCK": 16},
    "unhinted_reduction": {"XBLOCK": 64, "R0_BLOCK": 64},
}
# Of the example's length. Larger tensors may have 2**31 elements, and then need a second kernel, with 64-bit indices.
OTHER_LENGTHS = (0.002, 0.03, 0.26, 0.499, 0.999, 1.001, 1.5)


def calls():
    def tensor(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    def hidden(width=4096, dtype=torch.bfloat16):
        return tensor(8192, 1, width, dtype=dtype)

    logits, labels = tensor(2048, 152000), tensor(2048, dtype=torch.int64)
    normalizers, scales = (tensor(2048, dtype=torch.float32) for _ in range(2))
    rows = tensor(32768, 5760), tensor(32768, 1)
    heads, tables = tensor(8192, 48, 128)[:, 32:40], (hidden(128), hidden(128))
    models = logits, tensor(2048, 152000), None, (1.0, 1.0)
    distilled = *models, tensor(2048, 2, dtype=torch.float32), 0.5
    qk, cache = tensor(1000, 48, 128)[:, :40], (tensor(3000, 8, 64, 128), tensor(3000, 8, 64, 128))
    experts = (128, 1536, 2048)
    return {
        norm_and_gate.normalize: (hidden(), tensor(4096), 1e-6),
        norm_and_gate.normalize_backward: (hidden(), hidden(), tensor(4096), hidden(1, torch.float32)),
        pointwise._gate_backward: (hidden(12288), hidden(24576)),
        norm_and_gate._gated: (hidden(12288), hidden(12288), True),
        norm_and_gate._gated_backward: (hidden(12288), hidden(12288), hidden(12288), True),
        kernels.swiglu: (hidden(24576),),
        kernels.rotated: (tensor(8192, 32, 128), hidden(128), hidden(128), 1),
        pointwise._normalize_and_rotate: (heads, tensor(128), 1e-6, *tables),
        decoding.add_and_normalize: (tensor(1000, 4096), tensor(1000, 4096), tensor(4096), 1e-6),
        decoding.normalize_and_rotate_heads: (
            qk,
            tensor(128),
            tensor(128),
            32,
            1e-6,
            tensor(1000, 1, 128),
            tensor(1000, 1, 128),
        ),
        decoding.store_tokens: (
            tensor(1000, 40, 128)[:, 32:],
            qk[:, 32:],
            *cache,
            *(tensor(1000, dtype=torch.int64) for _ in "po"),
        ),
        decoding.merge_pages: (
            tensor(1000, 40, 128)[:, :32],
            tensor(16000, 8, 128),
            tensor(128000, dtype=torch.float32),
            tensor(37000, dtype=torch.int64),
        ),
        decoding.convolve_token: (tensor(1000, 8192), tensor(1000, 3, 8192), tensor(4, 8192), None),
        delta_rule._stacked_units: (*(tensor(1000, 64, 128)[:, start : start + 16] for start in (0, 16)), 32),
        delta_rule._write_token: (
            tensor(1000, 64, 128)[:, 32:],
            tensor(1000, 32, dtype=torch.float32),
            tensor(1000, 32),
            *(tensor(1000, 32, size, 128, dtype=torch.float32) for size in (2, 2, 128)),
        ),
        rotation._turned: (tensor(8192, 16, 256), *(hidden(32) for _ in range(4)), 1),
        expert_gates._weighted_swiglu: rows,
        expert_gates._weighted_swiglu_backward: (tensor(32768, 2880), *rows),
        expert_gates.weighted_swiglu_again: (tensor(32768, 2880), *rows),
        expert_rows._add_where_used: (
            tensor(*experts),
            tensor(128, dtype=torch.int32),
            tensor(*experts, dtype=torch.float32),
        ),
        expert_gates._clamped_swiglu: (*rows, 7.0, 1.702),
        expert_gates._clamped_swiglu_backward: (tensor(32768, 2880), *rows, 7.0, 1.702),
        vocabulary._softmax_sums: (logits, labels, 1.0),
        vocabulary._gradient_at_labels: (logits, labels, normalizers, scales, 1.0),
        vocabulary._into_gradient: (logits, normalizers, scales, 1.0),
        divergence._log_sums: models,
        divergence._divergence_sums: distilled,
        divergence._into_divergence_gradient: (*distilled, normalizers, scales, False),
    }


def pretend_to_have_an_h100():
    torch.utils._triton.has_triton = torch._inductor.scheduler.has_triton = lambda: True
    torch.utils._triton.triton_backend = lambda: triton.compiler.compiler.make_backend(TARGET)
    torch.utils._triton.triton_hash_with_backend = lambda: "sm90"
    torch.cuda.get_device_properties = lambda *_: H100
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: H100)
    CudaInterface.get_compute_capability = staticmethod(lambda *_: 90)
    torch._inductor.compile_fx._check_triton_bf16_support = lambda graph: None
    config.force_disable_caches = True
    # These passes trace their patterns, which are for attention and matrix products, on a real device.
    config.use_joint_graph_passes = config.pattern_matcher = config.joint_graph_constant_folding = False


def inductors_source(function, arguments):
    """Also the compiler's record of what it has assumed about the lengths."""
    found = []

    def stop_before_loading(graph):
        found.append((graph.codegen()[0].value, graph.sizevars.shape_env))
        raise InterruptedError

    GraphLowering.compile_to_module = stop_before_loading
    try:
        torch.compile(with_known_strides(function), options=INDUCTOR_OPTIONS, **OPTIONS)(*map(of_any_length, arguments))
    except Exception:
        if not found:
            raise
    return found[0]


def recompiling_lengths(shapes, length):
    """Those of the other lengths that break a guard. If the length was built in, that is all of them."""
    lengths = [max(2, round(share * length)) for share in OTHER_LENGTHS]
    symbols = [symbol for symbol, value in shapes.backed_var_to_val.items() if value == length]
    if not symbols or any(shapes.replace(symbol).is_number for symbol in symbols):
        return lengths

    def holds(other):
        values = shapes.backed_var_to_val | dict.fromkeys(symbols, other)
        in_range = all(other in shapes.var_to_range[symbol] for symbol in symbols)
        return in_range and all(guard.expr.subs(values) for guard in shapes.guards)

    return [other for other in lengths if not holds(other)]


def built_kernels(source, folder):
    for name, kernel in re.findall(r"(\w+) = async_compile.triton\('\w+', '''(.*?)''', device_str", source, re.S):
        heuristics = kernel[kernel.index("@triton_heuristics") : kernel.index("@triton.jit")]
        meta = eval(re.search(r"triton_meta=(.*),\n\s*inductor_meta", heuristics, re.S)[1], {"DeviceProperties": dict})
        path = folder / f"{name}.py"
        path.write_text(kernel.replace(heuristics, "").replace("triton_helpers.set_driver_to_gpu()", ""))
        kind = re.match(r"@triton_heuristics.(\w+)", heuristics)[1]
        if "YBLOCK" in meta["signature"]:
            kind = "tiled"
        elif kind == "reduction" and "ReductionHint.OUTER" in heuristics:
            kind = "columns"
        elif kind == "reduction" and "ReductionHint.DEFAULT" in heuristics:
            kind = "unhinted_reduction"
        constants = {key: BLOCKS[kind][key] for key in meta["signature"] if key in BLOCKS[kind]} | meta["constants"]
        function = runpy.run_path(str(path))[name]
        tree = triton.compiler.ASTSource(function, meta["signature"], constants, meta["configs"][0])
        assembly = triton.compile(tree, target=TARGET).asm
        loads = re.findall(r"ld\.global\S*", assembly["ptx"])
        yield {
            "name": name,
            "bytes": len(assembly["cubin"]),
            "vector_loads": sum(".v2." in load or ".v4." in load for load in loads),
            "scalar_16_bit_loads": sum(load.endswith(".b16") and ".v" not in load for load in loads),
        }


def main(folder):
    os.environ.update(TRITON_CACHE_DIR=str(folder / "triton"), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    pretend_to_have_an_h100()
    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = calls()
    built = {}
    for function, arguments in examples.items():
        source, shapes = inductors_source(function.plain, arguments)
        (folder / f"{function.plain.__name__}.txt").write_text(source)
        built[function.plain.__name__] = {
            "kernels": list(built_kernels(source, folder)),
            "recompiling_lengths": recompiling_lengths(shapes, len(arguments[0])),
        }
    (folder / "built.json").write_text(json.dumps(built, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
