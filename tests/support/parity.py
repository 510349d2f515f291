"""The same training in one process, with transformers, PEFT and torch.optim, one whole sequence at a time."""

import copy
import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion

from tests.support import harness, reward, vision

FLOAT32 = {"loss": 1e-5, "norm": 1e-4, "gradient": 1e-5, "weight": 1e-4}
# What bfloat16 may differ by from float32, after one step. Experts that swap on a near tie account for most.
BFLOAT16 = {"loss": 0.02, "relative gradient": 0.2}
NO_DECAY = r"bias|layernorm|rmsnorm|[._]norm(\.|$)"  # as in transformers' Trainer


def load(folder, kind=transformers.AutoModelForCausalLM):
    if kind is transformers.AutoModelForCausalLM and vision.has_processor(folder):
        kind = transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def sequences(groups):
    """Each sequence's ids, and the mask of its scored tokens."""
    return [
        (
            torch.tensor([*group.prefix, *branch.tokens]).long(),
            torch.tensor([False] * len(group.prefix) + branch.scored.tolist()),
        )
        for group in groups
        for branch in group.branches
    ]


def logprobs(model, groups, temperature=1.0):
    found = []
    for group in groups:
        for ids, scored in sequences([group]):
            logits = model(**vision.arguments(model, group, ids)).logits[0, :-1][scored[1:]]
            found.append((logits / temperature).log_softmax(-1).gather(1, ids[scored, None])[:, 0])
    return found


def replay_experts(model, groups):
    """Make transformers' routers choose, for each of these sequences, the experts that came with it."""
    routings = [np.concatenate([group.experts, branch.experts]) for group in groups for branch in group.branches]
    by_tokens = {tuple(ids.tolist()): routing for (ids, _), routing in zip(sequences(groups), routings, strict=True)}
    current = {}
    layers = model.get_decoder().layers
    blocks = {number: layer.mlp for number, layer in enumerate(layers) if hasattr(layer.mlp, "experts")}

    def note_logits(router, inputs, output):
        current["logits"] = output[0] if isinstance(output, tuple) else output

    def route(column, router, experts, inputs):
        chosen = torch.from_numpy(current["routing"][:, column]).long()
        chosen = torch.cat([chosen, chosen[-1:]])  # nothing reads the last token
        sigmoid = hasattr(router, "e_score_correction_bias")  # which only chooses, and does not weigh
        weights = (current["logits"].sigmoid() if sigmoid else current["logits"].softmax(-1)).gather(1, chosen)
        if getattr(model.config, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return inputs[0], chosen, weights * getattr(model.config, "routed_scaling_factor", 1)

    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: current.update(routing=by_tokens[tuple(inputs[0][0].tolist())])
    )
    columns = blocks if routings[0].shape[1] == len(layers) else range(len(blocks))
    for column, block in zip(columns, blocks.values(), strict=True):
        router = block.gate if hasattr(block, "gate") else block.router
        router.register_forward_hook(note_logits)
        block.experts.register_forward_pre_hook(functools.partial(route, column, router))


def sft_loss(model, start, trace, step):
    return -torch.cat(logprobs(model, trace.steps[step - 1][0])).mean()


def grpo_loss(model, start, trace, step):
    groups, temperature = trace.steps[step - 1][0], trace.config.sampling.temperature
    rewards = torch.tensor([reward.varied([branch.tokens.tolist() for branch in group.branches]) for group in groups])
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    with torch.no_grad():
        references = logprobs(start, groups, temperature)
    losses = []
    for own, reference, advantage in zip(logprobs(model, groups, temperature), references, advantages, strict=True):
        kl = (reference - own).exp() - (reference - own) - 1
        losses.append((-(own - own.detach()).exp() * advantage + trace.config.algorithm.beta * kl).mean())
    return torch.stack(losses).mean()


def stored(model):
    """The weights as transformers or PEFT writes them, which for experts differs from how it holds them."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return read_weights(folder)


def read_weights(folder):
    weights = {
        name: tensor.clone() for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()
    }
    return {_full_name(name): tensor for name, tensor in weights.items()}


def _full_name(name):
    """As in a causal language model, also for a weight of an adapter or of a model without a head."""
    name = name.removeprefix("base_model.model.")
    return f"model.{name}" if name.startswith(("embed_", "layers.", "norm.")) else name


def with_adapters(model, config, task="CAUSAL_LM"):
    """PEFT's LoRA, starting from the same random A as the run."""
    import peft

    from suite.engine.initial import initial_weight

    lora = config.lora
    settings = peft.LoraConfig(
        r=lora.lora_rank,
        lora_alpha=lora.lora_alpha,
        target_modules=_linear_layers(model, lora.target_regex, lora.target_modules),
        target_parameters=list(lora.target_parameters) or None,
        modules_to_save=list(lora.modules_to_save) or None,
        ensure_weight_tying=model.config.tie_word_embeddings and "embed_tokens" in lora.modules_to_save,
        task_type=task,
    )
    model = peft.get_peft_model(model, settings)
    for path, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            name = path.removeprefix("base_model.model.").replace(".base_layer", "")
            if hasattr(module, "parameter_name"):
                name += f".{module.parameter_name}"
            down = module.lora_A["default"].weight
            down.data.copy_(initial_weight(f"{name}.lora_A.weight", down.shape, config.run.seed))
    return model


def _linear_layers(model, pattern, names):
    """By their full names, since PEFT takes `down_proj`, `all-linear` and patterns to mean the experts too."""
    paths = [
        path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear | transformers.Conv1D)
    ]
    if pattern:
        return [path for path in paths if re.fullmatch(pattern, path)]
    if "all-linear" in names:
        return [path for path in paths if re.search(r"\.\d+\.", path)]
    return [path for path in paths if any(f".{path}".endswith(f".{name}") for name in names)]


def compare(trace, loss_function=None, model=None):
    """The largest absolute errors in loss, gradient norm, gradients and final weights, and the trained reference."""
    config = trace.config
    loss_function = loss_function or {"sft": sft_loss, "pretrain": sft_loss, "grpo": grpo_loss}[config.algorithm.recipe]
    model = model or load(config.model.model)
    start = copy.deepcopy(model)
    if config.lora.enabled:
        model = with_adapters(model, config, "SEQ_CLS" if config.algorithm.head == "score" else "CAUSAL_LM")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    spared = {p for name, p in model.named_parameters() if p.dim() < 2 or re.search(NO_DECAY, name)}
    groups = [
        {"params": [p for p in trained if p not in spared], "weight_decay": harness.DECAY},
        {"params": [p for p in trained if p in spared], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=harness.LR, betas=(0.9, 0.95), eps=harness.EPS)
    errors = dict.fromkeys(("loss", "norm", "gradient", "relative gradient"), 0.0)
    for step, (got_loss, got_norm) in enumerate(zip(trace.column("loss"), trace.column("grad_norm"), strict=True), 1):
        optimizer.zero_grad()
        loss = loss_function(model, start, trace, step)
        loss.backward()
        differences = gradient_differences(trace.gradients(step), model)
        norm = torch.nn.utils.clip_grad_norm_(trained, harness.CLIP).item()
        assert norm > 0.01, "a step without gradient proves nothing"
        found = {
            "loss": abs(loss.item() - got_loss),
            "norm": abs(norm - got_norm),
            "gradient": differences.abs().max().item(),
            "relative gradient": differences.norm().item() / norm,
        }
        errors = {name: max(errors[name], found[name]) for name in errors}
        optimizer.step()
    return errors | {"weight": largest_difference(read_weights(trace.checkpoint), stored(model))}, model


def assert_matches(trace, loss_function=None, model=None):
    errors, model = compare(trace, loss_function, model)
    assert all(errors[name] < limit for name, limit in FLOAT32.items()), errors
    return model


def largest_difference(got, want):
    assert got.keys() == want.keys()
    assert all(got[name].numel() == want[name].numel() for name in want)
    return max(
        (got[name].flatten().float() - want[name].flatten()).abs().nan_to_num(torch.inf).max().item() for name in want
    )


def _stored_gradients(model):
    """As matrices. Infinity stands for no gradient: that of a buffer, or of a weight that the loss does not reach."""
    holder = copy.deepcopy(model)
    for buffer in holder.buffers():
        buffer.data = torch.full(buffer.shape, torch.inf)
    for target, source in zip(holder.parameters(), model.parameters(), strict=True):
        assert source.grad is None or source.grad.isfinite().all()
        target.data.copy_(torch.inf if source.grad is None else source.grad)
    return {name: tensor.reshape(len(tensor) if tensor.dim() else 1, -1) for name, tensor in stored(holder).items()}


def _adapter_gradients(model):
    """Likewise, with the experts' factors stacked by rows, and what is trained whole under its name in the files."""
    factors, whole = {}, {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        gradient = torch.full_like(parameter, torch.inf) if parameter.grad is None else parameter.grad
        path, _, factor = name.removesuffix(".default.weight").rpartition(".")
        if factor not in ("lora_A", "lora_B"):
            whole[_full_name(name.replace(".modules_to_save.default", ""))] = gradient
            continue
        module = model.get_submodule(path)
        if hasattr(module, "parameter_name"):
            path = f"{path.replace('.base_layer', '')}.{module.parameter_name}"
            if factor == "lora_B":
                gradient = gradient.unflatten(1, (-1, module.num_experts)).movedim(2, 0).flatten(0, 1)
        factors[_full_name(f"{path}.{factor}.weight")] = gradient
    whole = revert_weight_conversion(model.get_base_model(), whole)
    return factors | {name: gradient.reshape(len(gradient), -1) for name, gradient in whole.items()}


def gradient_differences(rectangles, model):
    """Every copy on every rank is compared, and together they must cover every element that has a gradient."""
    wanted = _adapter_gradients(model) if hasattr(model, "peft_config") else _stored_gradients(model)
    covered = {name: tensor.isinf() for name, tensor in wanted.items()}
    differences = []
    for name, row, column, values in rectangles:
        place = slice(row, row + len(values)), slice(column, column + values.size(1))
        known = ~values.isnan()
        differences.append((values - wanted[name][place].nan_to_num(torch.nan, posinf=0))[known])
        covered[name][place] |= known
    missing = [name for name, mask in covered.items() if not mask.all()]
    assert not missing, f"gradients are missing or NaN: {missing}"
    return torch.cat(differences)
