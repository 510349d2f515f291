"""Requests against the real Slurm of slurm/test-cluster. No job here starts a worker."""

import re
import subprocess

import pytest

from launchers.slurm.checks import check_request
from launchers.slurm.cluster import job_components
from launchers.slurm.job import batch_script, components
from launchers.slurm.job_state import job_state
from launchers.start.srun import SrunLauncher
from suite.common.errors import ConfigError
from suite.config.load import load_config
from suite.controller.preflight import load_checked
from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import until
from tests.support.harness import write_config

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("request"), pytest.mark.usefixtures("cluster")]

SLURM_CONF = [
    "PartitionName=short Nodes=n[1-2] MaxTime=30 DefaultTime=4 MaxNodes=1 MaxMemPerNode=900 AllowQos=debug,normal",
    "PartitionName=all Nodes=n[1-4]",
    "PartitionName=wide Nodes=n[1-2] MinNodes=2",
    "PartitionName=closed Nodes=n[1-2] State=INACTIVE",
]


@pytest.fixture
def load(tmp_path, tiny_model):
    path = write_config(tmp_path, tiny_model(), recipe="grpo")
    return lambda overrides: load_config(path, re.split(r" (?=[\w.]+=)", overrides))


def checked_script(config):
    job = components(config, ask_cluster=True)
    check_request(config, job)
    return batch_script(config, job, "sleep 100")


def job_states(job):
    return [part.state for part in job_state(job).parts]


def sbatch(config, script, *options):
    (config.run.output_dir / "logs").mkdir(parents=True, exist_ok=True)
    done = subprocess.run(["sbatch", "--parsable", *options], input=script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(autouse=True)
def _empty_queue():
    yield
    slurm("scancel", "--user=nobody")
    assert_queue_empties()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("slurm.partition=nowhere", "no partition nowhere.*one of all, closed, infer, short, train, urgent, wide"),
        ("rollout.slurm.python=/no/python", r"cannot run the rollout pool \(No such file"),
        ("slurm.python=/bin/false", "cannot import hetsuite"),
        ("slurm.partition=closed", "takes no jobs now"),
        (
            "slurm.gpu_type=a100",
            r"1 a100 GPUs.*none \(its GPUs: gpu:h100:4.*fit `slurm.partition` all or infer or urgent",
        ),
        ("slurm.gpu_type=a100 slurm.gpu_request=constraint", "its features: h100"),
        ("slurm.constraint=a100&h100", "with a100&h100.*Change `slurm.constraint`"),
        ("gpus=12", "needs 3 nodes with 4 GPUs.*train has only 2. Lower `gpus`.*fit `slurm.partition` all or urgent"),
        ("gpus=8 nnodes=1 slurm.gpus_per_node=8", "1 node with 8 GPUs.*Lower `slurm.gpus_per_node`"),
        ("gpus=8 nnodes=1", "do not fit nodes of 4 GPUs. Raise `nnodes`"),
        ("gpus=3 nnodes=3 slurm.gpu_type=none", "needs 3 nodes with 3 CPUs, but the partition train has only 2"),
        ("gpus=4 slurm.cpus_per_gpu=3", r"12 CPUs.*the most is 8.*Lower `slurm.cpus_per_gpu`"),
        ("slurm.mem=63G", r"63G of memory,.*the most is 64000M.*Lower `slurm.mem`"),
        ("slurm.partition=short", r"by the estimate of `plan`.*the most is 900M.*more `nnodes`"),
        ("slurm.partition=short slurm.time=31", "short allows 00:30:00. Lower it"),
        ("slurm.partition=short slurm.signal_lead=240", "last 240 s by default"),
        ("slurm.partition=short slurm.qos=long", "allows debug, normal"),
        ("slurm.partition=short gpus=8", "allows a job 1"),
        ("slurm.partition=wide", "jobs of 2 or more. Raise `nnodes`"),
        ("train.gpus=8 rollout.gpus=1", "train and rollout need 3 nodes.*only 2 suit them.*`slurm.pack: true`"),
        ("train.gpus=8 rollout.gpus=1 rollout.slurm.partition=urgent slurm.gpu_type=h100", "only 2 suit them"),
    ],
)
def test_a_job_that_could_never_start_is_refused(load, overrides, message):
    with pytest.raises(ConfigError, match=message):
        checked_script(load(f"global_batch_size=96 {overrides}"))


def test_sbatch_alone_would_queue_such_a_job(load):
    config = load("train.gpus=8 rollout.gpus=1 slurm.check=false")
    assert job_states(sbatch(config, checked_script(config))) == ["PENDING", "PENDING"]


@pytest.mark.parametrize(
    ("overrides", "held"),
    [
        ("slurm.gpu_request=gpus-per-node slurm.gpu_type=a100 slurm.partition=urgent gpus=2", [[("n3", 2)]]),
        ("slurm={gpu_request: constraint, gpu_type: a100, constraint: h100|a100, partition: all}", [[("n3", 1)]]),
        ("slurm.gpu_request=exclusive slurm.gpus_per_node=4 gpus=8", [[("n1", 4), ("n2", 4)]]),
        ("slurm.partition=train,infer slurm.gpu_type=a100", [[("n3", 1)]]),
        ("train.gpus=8 rollout.gpus=1 rollout.slurm.partition=all", [[("n1", 4), ("n2", 4)], [("n3", 1)]]),
        ("slurm.pack=true train.gpus=2 rollout.gpus=1", [[("n1", 3)]]),
        ("slurm.pack=true train.gpus=4 train.nnodes=2 rollout.gpus=2 rollout.nnodes=2", [[("n1", 3), ("n2", 3)]]),
    ],
)  # fmt: skip
def test_an_accepted_job_starts_and_holds_its_pools(load, capsys, overrides, held):
    config = load(f"{overrides} slurm.mem=1G")
    job = sbatch(config, checked_script(config))
    until(lambda: set(job_states(job)) == {"RUNNING"})
    assert [[(node.name, node.gpus) for node in nodes] for nodes in job_components(job)] == held
    SrunLauncher(config, job)  # it refuses an allocation that is too small
    assert not capsys.readouterr().err


def test_components_that_may_block_each_other_are_noted(load, capsys):
    config = load("train.gpus=8 rollout.gpus=1 rollout.slurm.partition=urgent slurm.mem=1G")
    job = sbatch(config, checked_script(config))
    assert "train pool needs 2 nodes, which Slurm may give to rollout first" in capsys.readouterr().err
    until(lambda: "n1" in slurm("squeue", "--noheader", "--format=%Y"))  # planned for the rollout pool
    assert job_states(job) == ["PENDING", "PENDING"]


@pytest.mark.parametrize(("gib", "mem"), [((50, 60), "60G"), ((50, 70), "64000M")])
def test_pinned_buffers_alone_never_refuse_a_job(load, capsys, monkeypatch, gib, mem):
    monkeypatch.setattr("launchers.slurm.sizing.host_bytes", lambda config, pool, nodes, pinning: gib[pinning] << 30)
    assert f"--mem={mem}\n" in checked_script(load("gpus=1"))
    assert ("may need 70G of memory with its pinned buffers" in capsys.readouterr().err) == (mem == "64000M")


def test_slurm_reads_the_text_that_was_written(load, tmp_path):
    comment = "it's 50% of $HOME; `id` # é"
    options = f'["--comment={comment}", --nice=7]'
    config = load(f"output_dir={tmp_path}/a b'c $d slurm.sbatch_options={options} slurm.requeue=false")
    job = sbatch(config, checked_script(config), "--hold")
    record = slurm("scontrol", "show", "job", job)
    assert f"Comment={comment}" in record and "Nice=7" in record and "Requeue=0" in record
    assert f"StdOut={tmp_path}/a b'c $d/logs/slurm-{job}.log" in record


def test_the_warning_suits_the_partitions_default_limit(load):
    assert "--signal=B:USR2@60\n" in checked_script(load("slurm.partition=short slurm.mem=500M"))


def test_the_partition_may_come_from_the_environment(load, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "infer")
    with pytest.raises(ConfigError, match="the partition infer has none"):
        checked_script(load("slurm.gpu_type=h100"))


def test_a_users_own_listing_variables_hide_no_job(load, monkeypatch):
    config = load("slurm.mem=1G")
    job = sbatch(config, checked_script(config), "--hold")
    assert slurm("squeue", "--noheader", "--format=%u") == "nobody\n"
    with monkeypatch.context() as patch:
        for name, value in dict(PARTITION="infer", USERS="root", ACCOUNT="x", NAMES="x", QOS="x").items():
            patch.setenv(f"SQUEUE_{name}", value)
        assert job_states(job) == ["PENDING"]


def test_the_slingshot_profile_gives_every_component_and_step_the_jobs_network(tmp_path, tiny_model):
    path = write_config(tmp_path, tiny_model(), recipe="grpo", rollout={"gpus": 1}, slurm={"mem": "1G"})
    config, _ = load_checked(path, (), "slingshot")
    record = slurm("scontrol", "show", "job", sbatch(config, checked_script(config), "--hold"))
    assert record.count("Network=job_vni,single_node_vni") == 2
    assert all(pool.slurm.srun_options == ("--network=job_vni,single_node_vni",) for pool in config.pools)


def test_nodes_out_of_service_are_noted(load, capsys):
    slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=State=IDLE")
    try:
        checked_script(load("gpus=8 slurm.mem=1G"))
    finally:
        slurm("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert re.search("needs 2 nodes, and only 1 .* in service", capsys.readouterr().err)
