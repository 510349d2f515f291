"""Build every compiled function for an H100, without one: `python -m tests.support.sm90 FOLDER`. It needs Triton.

Inductor traces fake CUDA tensors of Qwen3-8B's sizes and writes Triton source, which is compiled ahead of time.
FOLDER/built.json gets the size of each function's binaries. Nothing runs, so this says nothing about values or speed.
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

from suite.device import expert_gates, kernels, norm_and_gate, rotation
from suite.engine import pointwise, vocabulary

TARGET = GPUTarget("cuda", 90, 32)
H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", gcnArchName="H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    total_memory=80 << 30, L2_cache_size=50 << 20, shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
)  # fmt: skip
# On a GPU these are tuned at the first launch.
BLOCKS = {"XBLOCK": 8, "YBLOCK": 32, "R0_BLOCK": 256, "RSPLIT_SIZE": 16, "NUM_STAGES": 1}


def calls():
    def tensor(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    def hidden(width=4096, dtype=torch.bfloat16):
        return tensor(8192, 1, width, dtype=dtype)

    logits, labels = tensor(2048, 152000), tensor(2048, dtype=torch.int64)
    normalizers, scales = (tensor(2048, dtype=torch.float32) for _ in range(2))
    rows = tensor(32768, 5760), tensor(32768, 1)
    return {
        norm_and_gate._normalize: (hidden(), tensor(4096), 1e-6),
        norm_and_gate._normalize_backward: (hidden(), hidden(), tensor(4096), hidden(1, torch.float32)),
        pointwise._gate_backward: (hidden(12288), hidden(24576)),
        norm_and_gate._gated: (hidden(12288), hidden(12288), True),
        norm_and_gate._gated_backward: (hidden(12288), hidden(12288), hidden(12288), True),
        kernels.swiglu: (hidden(24576),),
        kernels.rotated: (tensor(8192, 32, 128), hidden(128), hidden(128), 1),
        rotation._turned: (tensor(8192, 16, 256), *(hidden(32) for _ in range(4)), 1),
        expert_gates._weighted_swiglu: rows,
        expert_gates._weighted_swiglu_backward: (tensor(32768, 2880), *rows),
        expert_gates._clamped_swiglu: (*rows, 7.0, 1.702),
        expert_gates._clamped_swiglu_backward: (tensor(32768, 2880), *rows, 7.0, 1.702),
        vocabulary._softmax_sums: (logits, labels, 1.0),
        vocabulary._into_gradient: (logits, labels, normalizers, scales, 1.0),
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
    sources = []

    def stop_before_loading(graph):
        sources.append(graph.codegen()[0].value)
        raise InterruptedError

    GraphLowering.compile_to_module = stop_before_loading
    try:
        torch.compile(function, dynamic=True)(*arguments)
    except Exception:
        if not sources:
            raise
    return sources[0]


def binaries(source, folder):
    for name, kernel in re.findall(r"(\w+) = async_compile.triton\('\w+', '''(.*?)''', device_str", source, re.S):
        heuristics = kernel[kernel.index("@triton_heuristics") : kernel.index("@triton.jit")]
        meta = eval(re.search(r"triton_meta=(.*),\n\s*inductor_meta", heuristics, re.S)[1], {"DeviceProperties": dict})
        path = folder / f"{name}.py"
        path.write_text(kernel.replace(heuristics, "").replace("triton_helpers.set_driver_to_gpu()", ""))
        constants = {key: BLOCKS[key] for key in meta["signature"] if key in BLOCKS} | meta["constants"]
        function = runpy.run_path(str(path))[name]
        tree = triton.compiler.ASTSource(function, meta["signature"], constants, meta["configs"][0])
        yield triton.compile(tree, target=TARGET).asm["cubin"]


def main(folder):
    os.environ.update(TRITON_CACHE_DIR=str(folder / "triton"), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    pretend_to_have_an_h100()
    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = calls()
    built = {
        function.plain.__name__: list(map(len, binaries(inductors_source(function.plain, arguments), folder)))
        for function, arguments in examples.items()
    }
    (folder / "built.json").write_text(json.dumps(built))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
