"""The seconds that one replica takes to sample its share of a batch."""

import math
from typing import NamedTuple

from suite.memory.footprint import Footprint
from suite.timing.passes import Text, microbatch_seconds
from suite.timing.rates import Rates

# What a layer adds to a decoding step, in seconds, beyond reading its weights.
_GRAPHED_LAYER = 4e-5  # gaps between small kernels, in a CUDA graph
_EAGER_LAYER = 3e-4  # the least that the host takes to launch them, without one


class Requests(NamedTuple):
    """Their lengths are spread evenly from 0 to these limits."""

    number: int
    prompt: int
    completion: int
    group: int  # completions of one prompt


class Replica(NamedTuple):
    model: Footprint
    cache: float  # bytes on each of its GPUs
    graphs: bool  # it decodes with CUDA graphs
    most_rows: int | None = None


def sampling_seconds(replica: Replica, rates: Rates, requests: Requests) -> float:
    """The longest completion sets the number of decoding steps, unless the cache keeps others waiting."""
    model, mean = replica.model, requests.completion / 2
    at_once = _rows_at_once(replica, requests)
    longest = requests.completion * at_once / (at_once + 1)
    steps = longest + (requests.number - at_once) * mean / at_once
    tokens = requests.number * mean
    decoding = steps * _step_seconds(replica, rates, rows=tokens / steps)
    # A token of a long completion sees more keys, and a long completion has more tokens.
    cache_reads = tokens * _cache_bytes(model, requests.prompt / 2 + requests.completion / 3) / rates.memory
    prompts = math.ceil(requests.number / requests.group)
    prefill = Text(tokens=prompts * requests.prompt / 2, scored=0, seen=requests.prompt / 3)
    return decoding + cache_reads + microbatch_seconds(model, rates, prefill, "hidden", training=False)


def _rows_at_once(replica: Replica, requests: Requests) -> float:
    if not replica.graphs and not replica.model.model.cache_shape.paged:
        return 1
    held = _cache_bytes(replica.model, requests.prompt / 2 / requests.group + requests.completion / 3)
    return max(1, min(requests.number, replica.cache / max(1, held), replica.most_rows or requests.number))


def _cache_bytes(model: Footprint, tokens: float) -> float:
    """Of one sequence on one GPU."""
    shape, tp = model.model.cache_shape, model.layout.tp
    layers = shape.layers or [attention for layer in model.model.layer_work for attention in layer.attention]
    values = sum(
        min(tokens, layer.window or tokens) * max(1, layer.kv_heads / tp) * sum(layer.stored_dims) for layer in layers
    )
    return model.width * values + shape.row_bytes(model.width) / tp


def _step_seconds(replica: Replica, rates: Rates, rows: float) -> float:
    """A step reads the weights that any of its rows needs."""
    model = replica.model
    shape, tp = model.model, model.layout.tp
    table = 0 if shape.tied else model.words * shape.hidden  # only looked up
    chosen = 1 - (1 - shape.top_k / shape.experts) ** rows if shape.experts else 0
    reading = model.width * (model.dense - table + chosen * model.experts) / rates.memory
    products = sum(layer.products for layer in shape.layer_work) / tp + model.words * shape.hidden
    seconds = max(reading, 2 * rows * products / rates.products)
    seconds += 16 * rows * shape.vocab / rates.memory  # drawing from float32 logits
    seconds += shape.layers * (_GRAPHED_LAYER + 2 * rates.exchange(2 * rows * shape.hidden * model.width, tp, tp))
    return seconds if replica.graphs else max(seconds, shape.layers * _EAGER_LAYER)
