import json
import re

import pytest
import torch
import transformers

from launchers.submit import run
from launchers.submit.plan import make_plan
from suite.common.errors import ConfigError, Stopped
from suite.config.inference import Inference
from suite.controller import inference
from suite.controller.control import CANCELLED, Control
from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from tests.support import tiny
from tests.support.harness import forking_launcher, layout, read_lines, train, write_config
from tests.support.vllm_env import launcher_for


def configured(path, command, output, *overrides, **options):
    return load_checked(path, overrides, inference=Inference(command=command, output=output, **options))


def infer(path, command, output, *overrides, strict=False, **options):
    config, _ = configured(path, command, output, *overrides, **options)
    with forking_launcher(config, path.parent, strict) as launcher:
        return run.run(config, launcher)


def greedy_tokens(folder, prompts, limit):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for messages in prompts:
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            yield model.generate(ids, do_sample=False, max_new_tokens=limit)[0, ids.shape[1] :].tolist()


@pytest.mark.slow
def test_greedy_generation_gives_transformers_tokens_and_rows_for_sft(tmp_path, tiny_model):
    path = write_config(tmp_path, tiny_model(), recipe="dpo", beta=0.3, tuner_type="lora")
    output = infer(path, "generate", tmp_path / "out.jsonl", "temperature=0", "max_completion_length=12", strict=True)
    rows, lines = read_lines(tmp_path / "rows.jsonl"), read_lines(output)
    prompts = [row["messages"][:-1] for row in rows]
    assert [line["completion_ids"] for line in lines] == list(greedy_tokens(tiny_model(), prompts, 12))
    for row, line in zip(rows, lines, strict=True):
        assert line["messages"] == [*row["messages"][:-1], {"role": "assistant", "content": line["completion"]}]
        assert line["rejected_response"] == row["rejected_response"] and line["reward"] is None

    sft, _ = load_checked(write_config(tmp_path / "sft", tiny_model(), dataset=output), ())
    data = read_inputs(sft).data
    assert len(data.train) == sum(bool(line["completion"].strip()) for line in lines) > len(lines) / 2
    named = set(re.findall(r"'(\w+)'", "".join(data.notices)))
    assert named <= {"rejected_response", "solution"}  # the source's columns, and none that `generate` added


@pytest.mark.slow
@pytest.mark.vllm
def test_greedy_generation_with_vllm_gives_transformers_tokens(tmp_path, tiny_model):
    model = tiny_model("mistral", head_dim=32, num_hidden_layers=2)
    path = write_config(tmp_path, model, device="cpu")
    overrides = "use_vllm=true", "temperature=0", "max_completion_length=12", "max_cache_tokens=4096"
    config, _ = configured(path, "generate", tmp_path / "out.jsonl", *overrides)
    with launcher_for(config, tmp_path) as launcher:
        lines = read_lines(run.run(config, launcher))
    prompts = [row["messages"][:-1] for row in read_lines(tmp_path / "rows.jsonl")]
    assert [line["completion_ids"] for line in lines] == list(greedy_tokens(model, prompts, 12))
    assert config.uses_vllm and "vllm" in (tmp_path / ".out.jsonl.run/logs/rollout-0.log").read_text()


@pytest.mark.slow
def test_generation_goes_on_after_a_stop_and_filters_by_reward(tmp_path, tiny_model):
    path = write_config(tmp_path, tiny_model(), recipe="grpo")
    unbroken = read_lines(infer(path, "generate", tmp_path / "unbroken.jsonl"))
    assert len(unbroken) == 16 * 4

    config, _ = configured(path, "generate", tmp_path / "out.jsonl")
    control = Control()
    control.reason = CANCELLED
    with forking_launcher(config, tmp_path) as launcher, pytest.raises(Stopped, match="after 4 of 16 rows"):
        inference.infer(config, config.inference, launcher, control)
    assert not (tmp_path / "out.jsonl").exists()
    good = read_lines(infer(path, "generate", tmp_path / "out.jsonl", min_reward=0.5))
    assert good == [line for line in unbroken if line["reward"] >= 0.5] != unbroken
    assert "4 of 16 rows were done earlier" in (tmp_path / ".out.jsonl.run/logs/controller.log").read_text()

    other, _ = configured(path, "generate", tmp_path / "out.jsonl", "seed=1")
    with pytest.raises(ConfigError, match="was begun with another `seed`"):
        inference.check_inference(other, other.inference)


def validations():
    yield pytest.param("grpo", {"eval_temperature": 0.5, "eval_num_generations": 3}, id="grpo")
    yield pytest.param("dpo", {}, id="dpo")
    cases = {"sft": layout(tp=2, pp=2), "ppo": {}, "rm": {}, "embedding": {}, "kto": {}, "gkd": {"lmbda": 1}}
    for recipe, settings in cases.items():
        yield pytest.param(recipe, settings, id=recipe, marks=pytest.mark.thorough)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "settings"), validations())
def test_eval_of_a_checkpoint_equals_the_runs_own_validation(tmp_path, tiny_model, recipe, settings):
    sets = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", recipe, 10, seed) for seed, name in enumerate("xy", 1)}
    teacher = {"teacher_model": tiny_model("qwen3", seed=1)} if recipe == "gkd" else {}
    trace = train(tmp_path, tiny_model(), recipe=recipe, val_dataset=sets, tensors=False, **settings, **teacher)
    output = infer(tmp_path / "config.yaml", "eval", tmp_path / "results", f"model={trace.checkpoint}")
    logged = {name: value for name, value in trace.rows[-1].items() if name.startswith("eval_") and name != "eval_time"}
    assert json.loads((output / "metrics.json").read_text()) == pytest.approx(logged, abs=1e-6)
    if trace.config.sampling:
        assert read_lines(output / "samples.jsonl") == read_lines(tmp_path / "run/validation/step-2.jsonl")


@pytest.mark.parametrize(
    ("command", "settings", "pools"),
    [
        ("eval", {"recipe": "grpo", "train": {"gpus": 4}, "rollout": {"gpus": 2}, "max_lag": 1}, {"rollout": 2}),
        ("eval", {"recipe": "ppo", "train": {"gpus": 4}}, {"rollout": 4}),
        ("eval", {"recipe": "sft", "train": {"gpus": 2}}, {"train": 2}),
        ("generate", {"recipe": "kto", "gpus": 2}, {"rollout": 2}),
    ],
)
def test_only_the_pools_and_the_memory_that_are_needed_are_planned(tmp_path, tiny_model, command, settings, pools):
    path = write_config(tmp_path, tiny_model(), **settings)
    plan = make_plan(*configured(path, command, tmp_path / "out.jsonl"))
    assert {"+".join(pool["roles"]): pool["gpus"] for pool in plan["pools"]} == pools
    assert plan["pools"][0]["gib_per_gpu"].keys() <= {"policy", "sampler", "sampler cache"}


def test_nothing_is_replaced_and_nothing_runs_without_rows(tmp_path, tiny_model):
    def check(command, output, *overrides, **options):
        config, _ = configured(path, command, output, *overrides, **options)
        inference.check_inference(config, config.inference)

    path = write_config(tmp_path, tiny_model())
    with pytest.raises(ConfigError, match="exists, and would be replaced"):
        check("generate", tmp_path / "rows.jsonl")
    with pytest.raises(ConfigError, match="`--min-reward` needs a reward"):
        check("generate", tmp_path / "new.jsonl", min_reward=1)
    with pytest.raises(ConfigError, match="no rows to evaluate. Set `val_dataset`"):
        check("eval", tmp_path / "results")
    (tmp_path / "results").mkdir()
    (tmp_path / "results/metrics.json").touch()
    with pytest.raises(ConfigError, match="holds metrics.json of something else"):
        check("eval", tmp_path / "results", f"val_dataset={tmp_path}/rows.jsonl")
