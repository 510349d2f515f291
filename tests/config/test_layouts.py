import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.common.errors import ConfigError
from suite.config.layouts import SIZES, check_layout, stage_layers
from suite.config.sections import Layout
from suite.models.families import read_architecture


def make(*sizes, **more):
    return Layout(**dict(zip(SIZES, sizes, strict=False)), **more)


def test_left_over_layers_spare_the_outer_stages():
    assert stage_layers(make(1, 4), 30) == [7, 8, 8, 7]
    assert stage_layers(make(1, 2), 5) == [3, 2]
    assert stage_layers(make(1, 3, decoder_last_pipeline_num_layers=2), 9) == [3, 4, 2]
    assert stage_layers(make(1, 2, 2, decoder_first_pipeline_num_layers=2), 8) == [1, 3, 1, 3]


@pytest.mark.parametrize(
    ("layout", "gpus", "message"),
    [
        (make(2), 3, "`gpus: 3` does not divide"),
        (
            make(3),
            3,
            "8 attention heads. A valid layout on 3 GPUs: tensor_model_parallel_size=1 pipeline_model_parallel_size=3",
        ),
        (make(1, 6), 6, "more than the model's 5 layers"),
        (make(1, 1, 2), 1, "needs a `pipeline_model_parallel_size` above 1"),
        (make(1, 1, 1, 1, 2), 2, "this one is dense"),
        (make(1, 2, decoder_first_pipeline_num_layers=5), 2, "decoder_first_pipeline_num_layers=null"),
    ],
)
def test_an_impossible_layout_is_refused(tiny_model, layout, gpus, message):
    with pytest.raises(ConfigError, match=message):
        check_layout(layout, read_architecture(tiny_model()), gpus)


@settings(derandomize=True, deadline=None)
@given(sizes=st.tuples(*[st.integers(1, 5)] * 5), gpus=st.integers(1, 32), experts=st.sampled_from([0, 4, 6]))
def test_the_suggested_layout_is_valid(tiny_model, sizes, gpus, experts):
    model, layout = dataclasses.replace(read_architecture(tiny_model()), experts=experts), make(*sizes)
    try:
        check_layout(layout, model, gpus)
    except ConfigError as error:
        changes = dict(word.split("=") for word in str(error).rpartition("GPUs: ")[2].split())
        layout = Layout(**layout.model_dump() | changes)
        check_layout(layout, model, gpus)
    assert layout.dp(gpus) * layout.tp * layout.pp * layout.cp == gpus
