"""The keys that change a run's models: `model_impl`, `rope_scaling` and `max_model_len`."""

import json

import pytest
import transformers

from suite.common.errors import ConfigError
from suite.config.experiment import experiment
from suite.controller.preflight import load_checked
from suite.models.rope_scaling import rope_changes
from suite.models.traced import TracedArchitecture
from tests.support import harness, hosted, parity

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def load(folder, model, *overrides, **settings):
    return load_checked(harness.write_config(folder, model, **settings), overrides)


def test_the_fast_path_is_left_only_where_it_must_be(tmp_path, tiny_model):
    def policy(**settings):
        return load(tmp_path, tiny_model("qwen3"), **settings)[1]["policy"]

    plain, forced = policy(), policy(model_impl="transformers")
    assert isinstance(forced, TracedArchitecture) and not isinstance(plain, TracedArchitecture)
    assert forced.shapes() == plain.shapes()
    linear = policy(rope_scaling={"type": "linear", "factor": 2})
    assert linear.rope_frequencies == tuple(each / 2 for each in plain.rope_frequencies)
    assert linear.max_positions == 2 * plain.max_positions


@pytest.mark.parametrize(
    "override", ["rope_scaling={type: linear, factor: 2}", """rope_scaling='{"rope_type": "linear", "factor": 2}'"""]
)
def test_the_scaling_is_part_of_the_experiment(tmp_path, tiny_model, override):
    config, _ = load(tmp_path, tiny_model("qwen3"), override)
    assert experiment(config)["rope_scaling"] == {"rope_type": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(rope_scaling="yarn"), "needs a `factor`, or `max_model_len`"),
        (dict(max_model_len=4096), "needs `rope_scaling`"),
        (dict(rope_scaling="yam", max_model_len=4096), "must be one of linear"),
        (dict(rope_scaling={"type": "yarn", "facter": 2}), "no field `facter`"),
        (dict(rope_scaling={"type": "yarn", "factor": 0.5}), "1 or more"),
        (dict(rope_scaling=4), "takes a type"),
        (dict(rope_scaling={"type": "linear", "factor": 2}, max_model_len=10**6), "beyond the"),
    ],
)
def test_bad_scaling_names_the_fix(tmp_path, tiny_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, tiny_model("qwen3"), **settings)


def test_a_model_without_rope_is_refused(tmp_path):
    transformers.OPTConfig(num_hidden_layers=2).save_pretrained(tmp_path / "model")
    with pytest.raises(ConfigError, match="`rope_scaling` has no effect"):
        load(tmp_path, tmp_path / "model", rope_scaling="yarn", max_model_len=4096)


def scaled(fields, kind="yarn"):
    """The text config that transformers makes of the changed fields."""
    fields = fields | rope_changes(fields, {"rope_type": kind}, length=1000)
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(json.loads(json.dumps(fields))).get_text_config()


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_theta=5e5),
        dict(rope_theta=5e5, rope_scaling=None),
        dict(rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
        dict(rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2}, max_position_embeddings=512),
        dict(rope_parameters=YARN | {"factor": 2, "beta_fast": 7, "rope_theta": 5e5}, max_position_embeddings=512),
    ],
)
def test_each_form_of_file_keeps_its_base_and_gets_the_factor(rope):
    config = scaled({"model_type": "qwen3", "max_position_embeddings": 256} | rope)
    assert (config.rope_parameters, config.max_position_embeddings) == (YARN | {"rope_theta": 5e5}, 1024)


def test_only_the_full_layers_of_the_text_model_are_scaled():
    before = hosted.config("gemma3_text", max_position_embeddings=512)  # scaled by 2 already
    after = scaled({"model_type": "gemma3", "text_config": before.to_dict()}).rope_parameters
    assert after["sliding_attention"] == before.rope_parameters["sliding_attention"]
    assert after["full_attention"] == YARN | {"rope_theta": before.rope_parameters["full_attention"]["rope_theta"]}


def test_dynamic_scaling_still_sets_in_at_the_old_length():
    config = scaled({"model_type": "qwen3", "max_position_embeddings": 256}, "dynamic")
    assert (config.rope_parameters["factor"], config.max_position_embeddings) == (4, 256)


@pytest.mark.slow
def test_the_scaling_reaches_the_trainer_the_reference_the_sampler_and_the_checkpoint(tmp_path, tiny_model):
    source = tiny_model("qwen3")
    before = transformers.AutoConfig.from_pretrained(source)
    scaling = YARN | {"original_max_position_embeddings": before.max_position_embeddings}
    trace = harness.train(tmp_path, source, recipe="grpo", rope_scaling={"type": "yarn", "factor": 4})
    saved = transformers.AutoConfig.from_pretrained(trace.checkpoint)
    assert saved.rope_parameters == before.rope_parameters | scaling
    parity.assert_matches(trace, model=transformers.AutoModelForCausalLM.from_pretrained(source, config=saved))
    assert max(trace.column("logprob_gap")) < 1e-4


def test_faults_of_the_config_come_before_those_of_a_model(tmp_path):
    (tmp_path / "config.json").write_text("not JSON")
    with pytest.raises(ConfigError, match="`gpus: 3` does not divide"):
        load(tmp_path, tmp_path, "gpus=3", "tensor_model_parallel_size=2")
