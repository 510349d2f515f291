import pytest

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.load import load_config

SFT = "model: org/name\ndataset: rows.jsonl\n"
GRPO = SFT + "recipe: grpo\nreward_funcs: accuracy\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize("text", ["1e-5", "1E-5", "1.0e-5", "0.00001", "'1e-5'", ".1e-4"])
def test_an_exponent_is_a_number(load, text):
    assert load(f"{SFT}lr: {text}").optimizer.lr == load(SFT, f"lr={text}").optimizer.lr == 1e-5


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("12:00:00", "12:00:00"),
        ("30:00", "00:30:00"),
        ("04:00:00", "04:00:00"),
        ("90", "01:30:00"),
        ("2-3:30", "51:30:00"),
    ],
)
def test_a_time_means_what_it_means_to_slurm(load, text, limit):
    for config in (
        load(f"{SFT}slurm: {{time: {text}}}"),
        load(f"{SFT}slurm:\n  time: '{text}'"),
        load(SFT, f"slurm.time={text}"),
    ):
        assert config.pools[0].slurm.time == limit


@pytest.mark.parametrize("text", ["0123", "0x1F", "0o7", "1:30:00", "no", "on", "2025-01-31", ".inf", "="])
def test_what_only_looks_like_a_number_flag_or_date_stays_text(load, text):
    assert load(f"{SFT}system: {text}").data.system == load(SFT, f"system={text}").data.system == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("marks", ["\ufeff", "\ufeff\ufeff"])
def test_byte_order_marks_are_skipped(load, encoding, marks):
    assert load(f"{marks}{SFT}".encode(encoding)) == load(SFT)
    with pytest.raises(ConfigError, match=r"run.yaml:3: `lr: fast`"):
        load(f"{marks}{SFT}lr: fast".encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(load, encoding):
    text = f"\n{GRPO}system: Sei höflich\n\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_blocks_override_shared_keys_and_null_unsets(load):
    config = load(
        f"{GRPO}lr: 1\nbeta: null\ntemperature: 0.5\nslurm: {{account: 42, partition: a}}\n"
        "train: {gpus: 2, lr: 0.5}\nrollout: {gpus: 4, temperature: 0.7, slurm: {partition: b}}",
        "train.gpus=8",
    )
    assert (config.optimizer.lr, config.algorithm.beta, config.sampling.temperature) == (0.5, 0.04, 0.7)
    assert [(pool.roles, pool.gpus, pool.slurm.account, pool.slurm.partition) for pool in config.pools] == [
        (("train",), 8, "42", "a"),
        (("rollout",), 4, "42", "b"),
    ]
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    "text",
    [
        "train: {gpus: 2}",
        "gpus: 2\nrollout: {temperature: 1}",
        "train: {gpus: 2}\nrollout: {gpus: 2}\ncolocate_groups: [[rollout, train]]",
        "rollout: {gpus: 2}\ncolocate_groups: [[train, rollout]]",
    ],
)
def test_ways_to_share_a_pool(load, text):
    assert [(pool.roles, pool.gpus) for pool in load(GRPO + text).pools] == [(("train", "rollout"), 2)]


def test_ms_swifts_spellings(load):
    config = load(
        f"{SFT}rlhf_type: dpo\ntrain_type: lora\nuse_vllm: false\npadding_free: true\nattention_backend: flash"
    )
    assert (config.algorithm.recipe, config.lora.enabled, config.optimizer.lr) == ("dpo", True, 1e-4)
    assert len(config.notices) == 1 and "attention_backend, padding_free" in config.notices[0]


def test_paths_start_at_the_current_folder(load, tmp_path):
    config = load(GRPO.replace("accuracy", "[mine.py:f, pkg.module:g]"))
    assert config.rewards.reward_funcs == (f"{tmp_path}/mine.py:f", "pkg.module:g")
    assert config.run.output_dir == tmp_path / "runs" / "run"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRPO + "learning_rate: 1", r"run.yaml:5: unknown key `learning_rate`.*Did you mean `lr`"),
        (GRPO + "rolout: {gpus: 1}", "unknown role `rolout`.*Did you mean `rollout`"),
        (GRPO + "teacher: {gpus: 1}", "the teacher block names no model"),
        (GRPO + "colocate_groups: [[train, critic]]", "unknown role 'critic'"),
        (GRPO + "colocate_groups: [[train]]", "fewer than two roles"),
        (GRPO + "colocate_groups: [train, rollout]", "list of lists"),
        (GRPO + "colocate_groups: [[train, rollout], [rollout, train]]", "names rollout twice"),
        (
            GRPO + "colocate_groups: [[train, rollout]]\ntrain: {gpus: 2}\nrollout: {gpus: 1}",
            "gpus is 2 and rollout.gpus is 1",
        ),
        (GRPO + "colocate_groups: [[train, rollout]]\ngpus: 0", "`gpus: 0` leaves the train role no device"),
        (GRPO + "train: {gpus: 4, nnodes: 3}", "do not divide over `nnodes: 3`"),
        (GRPO + "train: {slurm: {time: 5}}\nrollout: {slurm: {time: 6}}", "different `slurm.time`"),
        (GRPO + "global_batch_size: 12", "run.yaml:5: `global_batch_size: 12`.*multiple of 8"),
        (SFT + "gpus: 4\nmicro_batch_size: 8", "4 data-parallel ranks times `micro_batch_size: 8`"),
        (GRPO + "num_generations: 1", "`num_generations: 1` cannot be used.*2 or more"),
        (GRPO + "temperature: 0", "`temperature: 0` cannot be used.*above 0"),
        (GRPO + "rollout: {lr: 1}", "Move it to the top level"),
        (GRPO + "reward_weights: [1, 2]", "2 values for 1 `reward_funcs`"),
        (GRPO + "mcore_model: x", "`mcore_model: x` is not supported"),
        (SFT + "teacher: {gpus: 1}", "recipe sft has no teacher role"),
        (SFT + "recipe: gkd", "`teacher_model` is missing"),
        (SFT + "recipe: ppo", "has no reward"),
        (SFT + "recipe: gkd\nteacher: {model: a/b, tensor_model_parallel_size: 2}", "differs from the trainer's"),
        (SFT + "recipe: gkd\nteacher: {model: a/b, lr: 1}", "not the teacher role's to set"),
        (GRPO + "loss_type: cispo", "`epsilon_high` is the ratio's cap"),
        (GRPO + "top_k: 5\nrollout_importance_sampling_mode: token_mask", "cannot correct"),
        (SFT + "metric_for_best_model: eval_los", "must be one of loss"),
        (SFT + "output_dir: ~no-such-user/x", "home folder"),
        (GRPO + "ref_model: ~no-such-user/x", "home folder"),
        (GRPO + "train: 4", "must be a block"),
        (GRPO + "partition: a", "belongs in a slurm block"),
        (GRPO + "slurm: {partiton: a}", "unknown key `slurm.partiton`.*`partition`"),
        (GRPO + "slurm: {account: 'a; b'}", "`slurm.account: a; b` cannot be used"),
        (GRPO + "slurm: {time: soon}", "write it as 12:00:00"),
        (GRPO + "train_iters: true", "not true or false"),
        (GRPO + "lr: nan", "finite"),
        (GRPO + "lr: 1\nlr: 2", "run.yaml:6: `lr` is also set at .*run.yaml:5"),
        (SFT + "reward_funcs: accuracy", "a key of grpo, ppo, but the recipe is sft"),
        (SFT + "recipe: gpro", "Did you mean"),
        (SFT + "\tlr: 1", "run.yaml:3: not valid YAML"),
        ("```yaml\n" + SFT + "```", "Markdown fence"),
        (SFT + "lr:\xa01\nseed: 1", "no-break space"),
        (SFT + "x: &a [*a]", "nests deeper"),
        (SFT + "x: " + "[" * 5000, "nests deeper"),
        (SFT + "x: !!python/name:os.getcwd", "not valid YAML"),
        ("dataset: rows.jsonl", "`model` is missing"),
        ("", "is empty"),
        (b"model: caf\xe9", "run.yaml:1: this is not UTF-8"),
    ],
    ids=lambda value: str(value).splitlines()[-1][:40] if value else "empty",
)
def test_refusals_name_the_cause(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_all_of_a_files_faults_come_in_one_message(load):
    faults = ["model_author: me", "lr: fast", "weight_decay: none", "max_length: -1", "fp16: true", "bf16: 2"]
    faults += ["enable_thinking: 3", "gpus: many", "slurm: {partiton: a, time: soon}"]
    with pytest.raises(ConfigError) as refusal:
        load(SFT + "\n".join(faults))
    lines = [int(line.split("run.yaml:")[1].split(":")[0]) for line in str(refusal.value).splitlines()]
    assert sorted(lines) == [*range(3, 12), 11]


def test_the_recipe_may_be_written_in_capitals(load):
    assert load(SFT + "recipe: DPO") == load(SFT + "recipe: dpo")


@pytest.mark.parametrize("override", ["moe_router_dtype=fp32", "train.moe_router_dtype=fp32"])
def test_the_router_can_be_float32(load, override):
    assert load(SFT).model.moe_router_dtype is None
    config = load(SFT, override)
    assert (config.model.moe_router_dtype, config.notices) == ("fp32", ())


@pytest.mark.parametrize("written", [": none", ": fp64", ": true", "rollout.: fp32", "rollout.: fp64"])
def test_other_router_types_of_ms_swift_are_accepted_with_a_notice(load, written):
    block, value = written.split(": ")
    config = load(GRPO, f"{block}moe_router_dtype={value}")
    assert config.model.moe_router_dtype is None
    assert f"`{block}moe_router_dtype: {value}` has no effect" in config.notices[0]
