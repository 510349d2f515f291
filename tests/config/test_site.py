import pytest

from suite.common.errors import ConfigError
from suite.config.site import SHIPPED
from suite.controller.preflight import load_checked
from tests.support.harness import write_config

PROFILE = """
transport: gloo
slurm: {account: lab, qos: long, partition: big, time: 60, env: {A: site, B: site}}
rollout:
  slurm: {partition: small, python: /opt/vllm/bin/python, env: {B: pool, C: pool}}
"""


@pytest.fixture
def load(tmp_path, tiny_model):
    def loaded(*overrides, profile=PROFILE, recipe="grpo", site=str(tmp_path / "site.yaml")):
        (tmp_path / "site.yaml").write_text(profile)
        return load_checked(write_config(tmp_path, tiny_model(), recipe=recipe), overrides, site)[0]

    return loaded


def test_each_pool_gets_its_block_over_the_top_level(load):
    config = load("rollout.gpus=1")
    train, rollout = (pool.slurm for pool in config.pools)
    assert (train.account, train.partition, train.python, train.env) == ("lab", "big", None, {"A": "site", "B": "site"})
    assert (rollout.account, rollout.partition, rollout.python) == ("lab", "small", "/opt/vllm/bin/python")
    assert rollout.env == {"A": "site", "B": "pool", "C": "pool"} and config.runtime.transport == "gloo"


def test_whatever_the_user_writes_wins(load):
    mine = "slurm={partition: mine, qos: null, env: {B: mine}}", "train.slurm.time=5", "transport=auto"
    config = load("rollout.gpus=1", *mine)
    for slurm in (pool.slurm for pool in config.pools):
        assert (slurm.partition, slurm.qos, slurm.time, slurm.env["B"]) == ("mine", None, "00:05:00", "mine")
        assert slurm.env["A"] == "site"
    assert config.runtime.transport == "auto"


@pytest.mark.parametrize(
    ("recipe", "overrides"), [("sft", []), ("grpo", []), ("grpo", ["colocate_groups=[[train, rollout]]"])]
)
def test_a_profile_never_adds_a_pool(load, recipe, overrides):
    (pool,) = load(*overrides, recipe=recipe).pools
    assert (pool.slurm.partition, pool.slurm.python) == ("big", None)


def test_a_users_default_and_its_alternatives(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("HETSUITE_SITE")

    def account(site):
        return load(site=site).pools[0].slurm.account

    assert account(None) is None
    (own := tmp_path / "hetsuite" / "sites").mkdir(parents=True)
    for name in ("default", "other", "modules"):
        (own / f"{name}.yaml").write_text(f"slurm: {{account: {name}}}")
    assert [account(site) for site in (None, "other", "modules", "none")] == ["default", "other", "modules", None]
    monkeypatch.setenv("HETSUITE_SITE", "other")
    assert [account(None), account("default")] == ["other", "default"]
    with pytest.raises(ConfigError, match="--site othr is neither.*Did you mean `other`"):
        account("othr")


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_the_shipped_profiles_apply(load, name):
    assert load("rollout.gpus=1", site=name).pools != load("rollout.gpus=1", site="none").pools


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("slurm:\n  acount: a", "site.yaml:2: unknown key `slurm.acount`. Did you mean `account`"),
        ("teacher:\n  slurm:\n    time: soon", "site.yaml:3: `teacher.slurm.time: soon` cannot be used"),
        ("account: a", "site.yaml:1: `account` belongs in a slurm block"),
        ("lr: 1", "cannot set `lr`. It holds `slurm` blocks"),
        ("rollout: {gpus: 4}", "cannot set `rollout.gpus`"),
        ("rolout: {slurm: {}}", "Did you mean `rollout`"),
        ("transport: pigeon", "site.yaml:1: `transport: pigeon` cannot be used"),
        ("slurm: big", "must be a block"),
        ("", "site.yaml is empty"),
    ],
)
def test_a_mistake_names_the_profiles_line(load, profile, message):
    with pytest.raises(ConfigError, match=message):
        load(profile=profile)
