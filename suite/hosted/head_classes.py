"""The classes of transformers that load a model which was saved with each kind of head."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from suite.hosted.build import meta_model
from suite.models.architecture import SCORE_HEAD


def head_classes(config: Any) -> dict[str, str]:
    """By the kind of head."""
    model = meta_model(config, torch.float32)
    published = [getattr(transformers, name, None) for name in config.architectures or ()]
    generating = [kind for kind in published if kind and kind.can_generate()]
    classes = {"lm": (*generating, type(model))[0].__name__}
    decoder = type(model.get_decoder())
    if not _head_reads_the_decoder(model):
        return classes
    bare = _build(transformers.AutoModel, config, decoder)
    if bare and bare.get_output_embeddings() is None:
        classes["embedding"] = type(bare).__name__
    if classifier := _build(transformers.AutoModelForSequenceClassification, config, decoder):
        inside = f"{classifier.base_model_prefix}."
        if [name for name in classifier.state_dict() if not name.startswith(inside)] == [SCORE_HEAD]:
            classes["score"] = type(classifier).__name__
    return classes


def _build(auto_class: Any, config: Any, decoder: type[nn.Module]) -> Any:
    try:
        with torch.device("meta"):
            model = auto_class.from_config(config, attn_implementation="eager")
    except (ValueError, ImportError):  # there is no such class, or its tower needs another package
        return None
    return model if any(type(module) is decoder for module in model.modules()) else None


class _Reached(Exception):
    pass


def _head_reads_the_decoder(model: Any) -> bool:
    """Some language models scale or transform the last hidden states, which their other classes do not."""
    head = model.get_output_embeddings()
    states = torch.rand(1, 2, head.in_features)

    class Output(SimpleNamespace):
        def __getitem__(self, _: int) -> Tensor:
            return states

    def reach(given: Tensor) -> None:
        raise _Reached(torch.equal(given.float(), states))

    model.get_decoder().forward = model.base_model.forward = lambda *_, **__: Output(last_hidden_state=states)
    head.forward = reach
    try:
        type(model).forward(model, input_ids=torch.zeros(1, 2, dtype=torch.long))
    except _Reached as reached:
        return reached.args[0]
    except Exception:  # it used further weights, or more of the decoder's output
        return False
    return False
