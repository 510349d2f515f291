"""tools/families: the verdict on each causal model type's default config, and the page that lists them."""

import argparse
import collections
import gc
import json
import multiprocessing
import re
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from suite.common.errors import ConfigError
from suite.hosted.build import decoder_layers, read_config
from suite.hosted.check import random_model, shallow_copy
from suite.hosted.shrink import shrink, with_layers
from suite.hosted.trace import encoded_trace
from suite.models.traced import TracedArchitecture
from tests.support import second_opinion

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
PACKED, IN_TURN, REFUSED, WRONG = "packed", "one at a time", "refused", "ACCEPTED AND WRONG"

# What every published config of these types has, and their default ones lack.
COMPLETIONS = {
    "dbrx": dict(attn_config=dict(rope_theta=5e5, clip_qkv=8.0), ffn_config=dict(moe_top_k=2)),
    "deepseek_v2": dict(num_experts_per_tok=6, n_group=1, topk_group=1),
    "dots1": dict(n_routed_experts=128, n_shared_experts=2, num_experts_per_tok=6),
    "hunyuan_v1_dense": dict(head_dim=128),
    "hunyuan_v1_moe": dict(head_dim=128, num_experts=64, moe_topk=8),
    "lfm2_moe": dict(num_hidden_layers=4, layer_types=["conv", "conv", "full_attention", "conv"]),
    "ministral": dict(head_dim=128),
    "nemotron": dict(num_key_value_heads=8),
}

OPENING = """\
# Model types

Look up the `model_type` of a model's config.json here, to see how it trains. The table is for each type's default
config, completed where that does not run, with as many of its layers as show every kind. Your model may turn on other
features, so [it is checked](models.md#the-check) on its own config when you submit a run.

- **packed**: many sequences lie in one row, and a shared prefix is computed once.
- **one at a time**: each sequence runs alone on the model's own attention, under data and pipeline parallelism.
- **refused**: the model cannot be trained exactly. Many BERT-like types are causal only with `is_decoder: true`.

With transformers {version}, {exact} of {total} types train exactly: {packed} packed, and {in_turn} one at a time.

## How a model is checked

The check makes the model's config small: its widths, vocabulary, experts, windows and sparse budgets. It keeps the
pattern of layers, and draws random weights. Then it compares the logits and every gradient with transformers' eager
code, which gets one sequence at a time. The logits must agree within 1e-4 of the largest, and each weight's gradient
within 1e-3 of its largest. It also runs each layer as a pipeline stage of its own, to find where the model can be cut.
It splits a packed model between two ranks, as TP and as CP do, and calls each layer again, as recomputation does.

`tools/families` writes this page. It compares each accepted type a second time, with other sizes, weights, rows and
cuts, through saved files. The largest relative error was {loss:.0e} in the loss and {gradient:.0e} in a gradient.
Both comparisons use float32 on a CPU. A third pass, in bfloat16 on [a simulated GPU](gpu.md#the-simulations), must give
finite gradients and a loss within 1% of transformers' in float32 or in bfloat16; its largest error was {bfloat16:.0e}.

## The types

| Type | Trains | Pipeline | Rules out | Reason |
|---|---|---|---|---|
"""


@dataclass
class Row:
    kind: str
    trains: str
    pipeline: str = ""
    rules_out: str = ""
    reason: str = ""
    gaps: dict = field(default_factory=dict)

    def __str__(self):
        return f"| {self.kind} | {self.trains} | {self.pipeline} | {self.rules_out} | {self.reason} |"


def default_fields(kind):
    return json.loads(transformers.CONFIG_MAPPING[kind](**COMPLETIONS.get(kind, {})).to_json_string(use_diff=False))


def with_fewer_layers(fields):
    """As many as show every kind, which halves the tool's time. All, where the model will be refused anyway."""
    try:
        config = read_config(fields)
        narrow = random_model(shrink(config))
        count, total = (len(decoder_layers(each)) for each in (shallow_copy(narrow), narrow))
        return json.loads(with_layers(config, count, total).to_json_string(use_diff=False))
    except Exception:
        return fields


def try_type(kind):
    try:
        fields = with_fewer_layers(default_fields(kind))
    except Exception:
        return Row(kind, REFUSED, reason="transformers has no valid default config of it")
    try:
        model = msgspec.json.decode(encoded_trace(json.dumps(fields)), type=TracedArchitecture)
    except ConfigError as error:
        return Row(kind, REFUSED, reason=getattr(error, "reason", str(error)))

    verdict = model.verdict
    reasons = [] if verdict.packed else [f"on a packed row, {verdict.why_not_packed}"]
    reasons += list(verdict.refused_cuts.values())[:1]
    pipeline = {0: "yes", model.layers - 1: "no"}.get(len(verdict.refused_cuts), "at some layers")
    row = Row(kind, PACKED if verdict.packed else IN_TURN, pipeline, _ruled_out(model), "; ".join(reasons))
    try:
        with tempfile.TemporaryDirectory() as folder:
            row.gaps = second_opinion.gaps(fields, verdict, Path(folder))
    except Exception as error:
        return Row(kind, WRONG, reason=f"the second comparison fails: {error!r}"[:300])
    return row if second_opinion.agrees(row.gaps) else Row(kind, WRONG, reason=str(row.gaps))


def _ruled_out(model):
    verdict = model.verdict
    reasons = {
        "TP": not verdict.packed or model.splits.unsplit_block or verdict.no_tensor_parallel,
        "CP": not verdict.packed or verdict.no_context_parallel,
        "recomputation": verdict.no_recomputation,
    }
    return ", ".join(name for name, reason in reasons.items() if reason)


def page(rows):
    counts = collections.Counter(row.trains for row in rows)
    opening = OPENING.format(
        version=transformers.__version__,
        total=len(rows),
        exact=counts[PACKED] + counts[IN_TURN],
        packed=counts[PACKED],
        in_turn=counts[IN_TURN],
        **{name: max(row.gaps.get(name, 0) for row in rows) for name in second_opinion.LIMITS},
    )
    without_errors = [replace(row, reason=re.sub(r" \(\w+(Error|Exception)\b.*", "", row.reason)) for row in rows]
    return opening + "".join(f"{row}\n" for row in without_errors)


def _timed(kind):
    gc.collect()
    gc.freeze()  # or each collection would walk all that is imported
    start = time.process_time()
    return try_type(kind), time.process_time() - start


def main(usage):
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=2, help="how many types are tried at once")
    parser.add_argument("--page", type=Path, default=PAGE, help="where a run of every type writes its table")
    options = parser.parse_args()
    if unknown := sorted(set(options.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        parser.error(f"transformers {transformers.__version__} has no causal model of the type {unknown[0]!r}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.compiler.set_stance("force_eager")

    rows = []
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for row, seconds in pool.imap(_timed, options.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
            rows.append(row)
            gaps = "".join(f"{name} {gap:.0e}, " for name, gap in row.gaps.items())
            print(row, f"{gaps}{seconds:.1f} s", flush=True)
    print(dict(collections.Counter(row.trains for row in rows)))
    if not options.types:
        options.page.write_text(page(rows))
    return int(any(row.trains == WRONG for row in rows))
