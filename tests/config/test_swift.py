"""Files in the form of ms-swift's Ray-Megatron examples."""

import pytest

import hetsuite as api
from suite.common.errors import ConfigError
from suite.config import swift
from suite.config.load import load_config
from tests.support import real_size, tiny
from tests.support.harness import forking_launcher, read_lines

COMMON = """
model: Qwen/Qwen3-8B
dataset: org/rows#64
dataset_num_proc: 1
split_dataset_ratio: 0
bf16: true
global_batch_size: 8
micro_batch_size: 2
max_length: 96
max_completion_length: 12
train_iters: 2
logging_steps: 1
lr: 2e-5
min_lr: 2e-5
lr_warmup_fraction: 0.0
temperature: 1.0
attention_backend: flash
padding_free: true
cross_entropy_loss_fusion: true
sequence_parallel: true
recompute_granularity: selective
freeze_vit: true
finetune: true
no_save_optim: true
no_save_rng: true
use_vllm: true
offload_model: true
offload_optimizer: true
sleep_level: 1
train:
  gpus: 1
  tuner_type: lora
  lora_rank: 4
  lora_alpha: 16
  tensor_model_parallel_size: 1
  expert_model_parallel_size: 1
  output_dir: megatron_output/mine
rollout:
  gpus: 1
  vllm_tensor_parallel_size: 1
  vllm_gpu_memory_utilization: 0.4
  vllm_max_model_len: 128
"""
TOGETHER = "colocate_groups: [[train, rollout]]\n"
GRPO = f"""{COMMON}
rlhf_type: grpo
num_generations: 4
generation_batch_size: 16
reward_funcs: [format, "plugin.py:Varied"]
beta: 0
epsilon_high: 0.28
loss_type: grpo
top_p: 1.0
log_rollout_offpolicy_metrics: true
"""
GKD = COMMON + "rlhf_type: gkd\nbeta: 0.5\nsft_alpha: 0.0\ngkd_logits_topk: 16\noffload_teacher_model: true\n"
TEACHER = """
teacher:
  gpus: 1
  model: Qwen/Qwen3-32B
  vllm_tensor_parallel_size: 1
  vllm_gpu_memory_utilization: 0.9
  vllm_engine_kwargs: {"max_logprobs": 16}
"""
BESIDE = "teacher_model: Qwen/Qwen3-32B\n"
FILES = {
    "grpo together": (GRPO + TOGETHER, ["train rollout"]),
    "grpo apart": (GRPO, ["train", "rollout"]),
    "grpo from a teacher": (
        COMMON + TOGETHER + BESIDE + "rlhf_type: grpo\nnum_generations: 1\nsteps_per_generation: 2\nteacher_kl_coef: 1",
        ["train rollout teacher"],
    ),
    "gkd together": (GKD + TOGETHER + BESIDE, ["train rollout teacher"]),
    "gkd with rollout apart": (GKD + BESIDE, ["train teacher", "rollout"]),
    "gkd with a vLLM teacher": (GKD + TOGETHER + TEACHER, ["train rollout", "teacher"]),
}
PLUGIN = """
class Varied:
    def __init__(self, args=None):
        self.calls = 0

    def __call__(self, texts, messages, response_token_ids, **columns):
        assert [chat[-1]["content"] for chat in messages] == texts and messages[0][0]["role"] == "user"
        return [sum(ids) % 7 for ids in response_token_ids]
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real_size.write_models(tmp_path)
    (tmp_path / "plugin.py").write_text(PLUGIN)

    def write(text):
        (tmp_path / "swift.yaml").write_text(text)
        return tmp_path / "swift.yaml"

    return write


@pytest.mark.parametrize("name", FILES)
def test_it_plans(write, name):
    text, pools = FILES[name]
    plan = api.plan(write(text))
    assert [" ".join(pool["roles"]) for pool in plan["pools"]] == pools and plan["batch_script"]
    assert any("attention_backend" in notice for notice in plan["notices"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo together", "gkd with a vLLM teacher"])
def test_it_runs(write, tmp_path, tiny_model, name):
    """With the built-in sampler, since vLLM has an environment of its own."""
    from suite.controller import training
    from suite.controller.preflight import load_checked

    rows = tiny.write_rows(tmp_path / "rows.jsonl", name.split()[0])
    text = FILES[name][0].replace("Qwen/Qwen3-8B", str(tiny_model("qwen3"))).replace("org/rows", str(rows))
    config, _ = load_checked(write(text.replace("Qwen/Qwen3-32B", str(tiny_model("qwen2")))), ["use_vllm=false"])
    with forking_launcher(config, tmp_path) as launcher:
        checkpoint = training.train(config, launcher)
    assert checkpoint == tmp_path / "megatron_output" / "mine" / "checkpoint-2"
    norms = [row["grad_norm"] for row in read_lines(checkpoint.parent / "logging.jsonl") if "grad_norm" in row]
    assert len(norms) == 2 and min(norms) > 0


def test_a_vllm_teacher_is_split_as_vllm_would_split_it(write):
    overrides = ["pipeline_model_parallel_size=2", "teacher.gpus=4", "teacher.vllm_tensor_parallel_size=4"]
    config = load_config(write(GKD + TEACHER), overrides)
    assert (config.teacher.tp, config.teacher.pp, config.layout.pp, config.replica_size) == (4, 1, 2, 1)
    assert config.vllm.vllm_gpu_memory_utilization == 0.4 and not config.vllm.vllm_engine_kwargs
    assert "its vllm_engine_kwargs, vllm_gpu_memory_utilization have no effect" in config.notices[0]


def test_other_ways_to_say_a_setting(write, tmp_path):
    (tmp_path / "prompt.txt").write_text("Think first.", encoding="utf-8-sig")
    more = """system: prompt.txt\nenable_thinking: false\nrouter_replay_mode: disabled\ncolumns: '{"q": "query"}'"""
    config = load_config(write(GRPO + more))
    assert (config.algorithm.steps_per_generation, config.model.torch_dtype) == (2, "bfloat16")
    assert (config.data.system, config.data.columns) == ("Think first.", {"q": "query"})
    assert config.data.chat_template_kwargs == {"enable_thinking": False} and not config.sampling.moe_routing_replay
    assert load_config(write(GRPO + "system: Write to notes.txt")).data.system == "Write to notes.txt"
    assert "gkd samples for each step" in load_config(write(GKD + BESIDE + "steps_per_generation: 2")).notices[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generation_batch_size=12", "must be a multiple of `global_batch_size: 8`"),
        ("generation_batch_size=[1]", "must be a multiple"),
        ("global_batch_size=0", "`global_batch_size: 0` cannot be used"),
        ("steps_per_generation=3", "`generation_batch_size` and `steps_per_generation` disagree"),
        ("torch_dtype=float32", "`bf16` and `torch_dtype` disagree"),
        ("router_replay_mode=R2", "Use R3 or disabled"),
        ("bf16=[1]", "Use true or false"),
        ("enable_thinking=maybe", "true or false"),
        ("columns='{broken'", "`columns: {broken` cannot be used"),
        ("system=missing.txt", "cannot be read as UTF-8 text: No such file"),
        ("teacher.vllm_tensor_parallel_size=0", "`teacher.vllm_tensor_parallel_size: 0` cannot be used"),
        ("external_plugins=plugin.py", "file.py:Class"),
        ("async_generate=true", "max_lag: 1"),
        ("optimizer=muon", "AdamW"),
    ],
)
def test_refusals(write, override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(GRPO + TEACHER), [override])


@pytest.mark.parametrize(
    "line",
    ["hub_token: s3cret", "wandb_api_key: s3cret", "ENV: {A: s3cret}", "env: {A: s3cret}", "slurm: {env: s3cret}"],
)
def test_a_refusal_repeats_no_secret(write, line):
    with pytest.raises(ConfigError) as refusal:
        load_config(write(GRPO + line))
    assert "s3cret" not in str(refusal.value)


def test_no_key_is_both_harmless_and_refused():
    assert not swift.WITHOUT_EFFECT & swift.UNSUPPORTED.keys()
