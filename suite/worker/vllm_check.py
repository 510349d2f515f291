"""Starting vLLM as a run would, on a made-up model, and seeing that new weights take effect."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from suite.config.config import Config
from suite.config.sampling import SamplingSettings
from suite.config.sections import LoraSettings
from suite.device.device import Device
from suite.device.pager import Pager
from suite.rpc.messages import Checked, Load, Request
from suite.worker.rollout_role import VllmRole

_PROMPT = np.arange(3, 153, dtype=np.int32)  # longer than a block of the prefix cache, so that stale keys would show
_LARGEST_GAPS = {torch.float32: 0.002, torch.bfloat16: 0.1}  # other weights give about 1
_engines: list[VllmRole] = []  # dropping one would destroy the pool's process group


def check_vllm(config: Config, device: Device) -> Checked:
    """Every rank of the rollout pool must call this."""
    from transformers import LlamaConfig, LlamaForCausalLM
    from vllm import __version__

    fields = _made_up_fields(config.replica_size)
    dtype = device.dtype(config.model.torch_dtype)
    pager = Pager(device, bucket_bytes=1 << 20)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        load = Load({"policy": folder}, fields["vocab_size"], checkpoint=None, steps=1, stop_tokens=())
        paging = config.paging.resolve(colocated=len(config.pool("rollout").roles) > 1, gpu=device.gpu)
        _engines.append(role := VllmRole(_for_made_up_model(config), load, device, pager, paging))

    for version in (0, 1):  # the first weights, and an update
        torch.manual_seed(version)
        model = LlamaForCausalLM(LlamaConfig.from_dict(fields)).requires_grad_(False)
        pager.need()  # a colocated engine sleeps while the trainer works
        pager.need(overwrite=role.weights())
        weights = {name: weight.to(device.handle, dtype) for name, weight in model.state_dict().items()}
        role.take(((name, 0, weight.view(len(weight), -1)) for name, weight in weights.items()), everything=True)
        role.version = version
        if not (gap := _logprob_gap(role, model, version)) < _LARGEST_GAPS[dtype]:
            when = "after a weight update" if version else "on its first weights"
            problem = f"{when}, vLLM {__version__} gives log-probabilities {gap:.2g} away from transformers'"
            return Checked("failed", f"{problem}. Install vLLM 0.32 without `vllm_engine_kwargs`, or drop `use_vllm`.")
    return Checked("ok", f"vLLM {__version__} started, and follows a weight update to within {gap:.1g} of transformers")


def _made_up_fields(ranks: int) -> dict[str, Any]:
    """The config.json of a Llama that tensor parallelism can split over `ranks`."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 256 * ranks,
        "hidden_size": 128 * ranks,
        "intermediate_size": 256 * ranks,
        "num_hidden_layers": 2,
        "num_attention_heads": 2 * ranks,
        "num_key_value_heads": ranks,
        "max_position_embeddings": 512,
        "initializer_range": (128 * ranks) ** -0.5,  # so that logits differ by about 1, whatever the width
    }


def _for_made_up_model(config: Config) -> Config:
    """The user's engine, without what depends on their model."""
    assert config.vllm
    vllm = config.vllm.model_copy(update={"vllm_max_model_len": None, "vllm_enable_expert_parallel": False})
    sampling = SamplingSettings(temperature=1.0, max_cache_tokens=2048)
    return config.model_copy(update={"vllm": vllm, "sampling": sampling, "lora": LoraSettings()})


def _logprob_gap(role: VllmRole, model: Any, version: int) -> float:
    """The mean over sampled tokens."""
    request = Request(key=0, prompt=_PROMPT, seeds=[(0,), (1,)], max_tokens=16)
    gaps = []
    role.wake(version)
    role.sampler.add([request])
    while role.sampler.busy:
        role.sampler.step()
    for sampled in role.sampler.pending.collect():
        for completion in sampled.completions:
            tokens = torch.from_numpy(np.concatenate([_PROMPT, completion.tokens])).long()
            logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
            gaps.append(float(np.abs(logprobs[len(_PROMPT) - 1 :, 0].numpy() - completion.logprobs).mean()))
    return float(np.max(gaps))  # which, unlike max, keeps a NaN
