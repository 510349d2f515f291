"""A named case with a few layers, for the counts that do not depend on the depth."""

import contextlib
from unittest import mock

from tests.support import real_size
from tests.support.cost import meta_gpu
from tests.support.cost.command import loaded
from tests.support.cost.rank import measure


def train_phase(case, overrides="", layers=None, adapters=True):
    """With `adapters` false, LoRA's layers compute only their frozen products, forwards and backwards."""
    meta_gpu.install()
    from suite.engine.lora import Lora

    with contextlib.ExitStack() as undo:
        if layers:
            shapes = {name: _with_layers(shape, layers) for name, shape in real_size.SHAPES.items()}
            undo.enter_context(mock.patch.dict(real_size.SHAPES, shapes))
        if not adapters:
            undo.enter_context(mock.patch.object(Lora, "_in_place_of", lambda _, __, frozen, x: frozen(x)))
        config, models = undo.enter_context(loaded(case, overrides.split()))
        return measure(config, models, config.pool("train"), microbatches=1)["phases"]["train"]


def _with_layers(shape, layers):
    if "text_config" in shape:
        return shape | {"text_config": _with_layers(shape["text_config"], layers)}
    return shape | {"num_hidden_layers": layers}
