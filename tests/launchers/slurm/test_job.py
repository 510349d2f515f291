"""The request as worked out without a cluster."""

import itertools
import json
import math
import re

import pytest

from launchers.slurm import cluster
from launchers.slurm.job import batch_script, components
from launchers.start.srun import SrunLauncher
from suite.common.errors import ConfigError
from suite.common.secrets import holds_secret, redact
from suite.config.load import load_config
from suite.memory.host_memory import host_bytes
from tests.support.harness import write_config


@pytest.fixture
def load(tmp_path, tiny_model):
    path = write_config(tmp_path, tiny_model(), recipe="gkd", lmbda=1, teacher_model=tiny_model(), global_batch_size=48)
    return lambda *overrides: load_config(path, overrides)


def script(config):
    return batch_script(config, components(config, ask_cluster=False), "true")


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        (["slurm.time=2"], "--signal=B:USR2@30"),
        (["slurm.time=2", "slurm.signal_lead=100"], "--signal=B:USR2@100"),
        (["rollout.gpus=1", "rollout.slurm.requeue=false"], "--no-requeue"),
        (["slurm.sbatch_options=--gres=nvme:100 --exclude=n7"], "--gres=gpu:1,nvme:100"),
        (["slurm.sbatch_options=[--comment=a b]"], '--comment="a b"'),
    ],
)
def test_every_component_has_the_option(load, overrides, line):
    assert all(f"#SBATCH {line}\n" in part for part in script(load(*overrides)).split("#SBATCH hetjob"))


def test_memory_is_the_estimate_unless_given(load):
    apart = "train.gpus=16", "rollout.gpus=2", "rollout.slurm.mem=none"
    config = load(*apart)
    estimate = math.ceil(host_bytes(config, config.pools[0], 2) / 2**30)
    assert re.findall("--mem=(.*)", script(config)) == [f"{estimate}G"]

    config = load("train.gpus=2", "rollout.gpus=2", "slurm.pack=true")
    both = math.ceil(sum(host_bytes(config, pool, 1) for pool in config.pools) / 2**30)
    assert re.findall("--mem=(.*)", script(config)) == [f"{both}G"]
    with pytest.raises(ConfigError, match="packed pools share their nodes, but `slurm.mem` is 1G and 2G"):
        script(load("slurm.pack=true", "train.slurm.mem=1G", "rollout.slurm.mem=2G"))


def test_only_pools_on_the_same_hardware_are_packed(load):
    config = load("slurm.pack=true", "train.slurm.partition=big", "rollout.gpus=6", "teacher.gpus=2")
    found = [(each.name, each.nodes, each.gpus_per_node) for each in components(config, ask_cluster=False)]
    assert found == [("train", 1, 1), ("rollout+teacher", 1, 8)]


def test_packed_pools_get_disjoint_gpus_of_what_was_asked_for(load, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "0")
    monkeypatch.setattr(cluster, "node_address", lambda name: "127.0.0.1")
    for sizes in itertools.product((1, 4, 6, 16), (1, 3, 12), (2, 8)):
        gpus = (f"{role}.gpus={size}" for role, size in zip(("train", "rollout", "teacher"), sizes, strict=True))
        config = load("slurm.pack=true", "slurm.mem=1G", *gpus)
        (request,) = components(config, ask_cluster=False)
        nodes = [cluster.Node(str(n), request.cpus_per_node, request.gpus_per_node) for n in range(request.nodes)]
        monkeypatch.setattr(cluster, "job_components", lambda job_id, nodes=nodes: [nodes])
        first_gpus = SrunLauncher(config, "1")._first_gpus
        share = {pool.name: pool.gpus // pool.nnodes for pool in request.pools}
        used = [(node, first + i) for (pool, node), first in first_gpus.items() for i in range(share[pool])]
        assert len(used) == len(set(used)) == sum(sizes), sizes
        assert max(gpu for _, gpu in used) < request.gpus_per_node <= 8, sizes
        assert {node for node, _ in used} == {node.name for node in nodes}, sizes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["slurm.time=2", "slurm.signal_lead=120"], "120` seconds leave nothing of `slurm.time: 00:02:00`"),
        (["slurm.pack=true", "rollout.slurm.pack=false"], "different `slurm.pack`"),
        (["slurm.sbatch_options=-x n1"], "long form"),
        (["slurm.sbatch_options=--mem-per-cpu=4G"], "set `slurm.mem` instead"),
        (["slurm.sbatch_options=--array=1-3"], "cannot work with --array"),
        (["slurm.sbatch_options=--gres=gpu:8"], "`slurm.gpu_request`"),
        (['slurm.sbatch_options=["--comment=a\\n#SBATCH --qos=x"]'], "cannot hold"),
        (["slurm.job_name=a b"], "no spaces"),
        (['slurm.prefix="apptainer \'exec"'], "No closing quotation"),
        (["slurm.env=[A=1]"], "block of names and values"),
        (["slurm.env={A B: 1}"], "a variable's name"),
        (["slurm.env.PATH=/opt/bin:${PATH}"], "write an export line in `slurm.setup`"),
        (["slurm.interface=ib0,ib1"], "one network interface"),
        (["colocate_groups=[[train, rollout]]", "train.slurm.env.A=1", "rollout.slurm.env.A=2"], "give A different"),
    ],
)
def test_bad_slurm_keys_are_refused(load, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(*overrides)


def test_variables_add_up_and_are_never_written_out(load):
    config = load("slurm.env={A: s3cret, B: 1}", "rollout.slurm.env={B: true, C: ''}")
    assert [pool.slurm.env for pool in config.pools] == [
        {"A": "s3cret", "B": "1"},
        {"A": "s3cret", "B": "true", "C": ""},
    ]
    assert "s3cret" not in json.dumps(config.resolved()) + config.model_dump_json() + repr(config) + script(config)


@pytest.mark.parametrize(
    "override",
    [
        "slurm.prefix=apptainer exec --env HF_TOKEN=s3cret image.sif",
        "slurm.prefix=apptainer exec --env A=1,WANDB_API_KEY=s3cret image.sif",
        "slurm.setup=export DB_PASSWORD='s3cret'",
        "slurm.srun_options=--container-image=docker://me:s3cret@registry.example/image",
        "slurm.sbatch_options=--comment=hf_s3cret0123456789abcdefghijklmnop",
        "slurm.env={KEY: s3cret, OTHER: [1]}",
        "slurm.env=KEY=s3cret",
    ],
)
def test_a_misplaced_secret_is_refused_and_not_shown(load, override):
    with pytest.raises(ConfigError, match="slurm.env") as refusal:
        load(override)
    assert "s3cret" not in str(refusal.value)


def test_what_counts_as_a_secret(monkeypatch):
    harmless = (
        "export HF_TOKEN=$(cat ~/token)",
        "TOKENIZERS_PARALLELISM=false",
        "max_tokens=5",
        "--mail-user=a@b.example",
    )
    assert not any(map(holds_secret, harmless))
    monkeypatch.setenv("JUDGE_KEY", "0123456789abcdef")
    text = "401 from https://me:pw@judge.example/v1?api_key=abc&n=1 with 0123456789abcdef"
    assert redact(text) == "401 from https://<hidden>@judge.example/v1?api_key=<hidden>&n=1 with <hidden>"
