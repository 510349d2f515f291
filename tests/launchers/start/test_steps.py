"""Job steps and shells on the real Slurm of slurm/test-cluster, with small programs in the place of workers."""

import contextlib
import json
import os
import pty
import pwd
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from launchers.cli.interactive import attach, shell
from launchers.start.srun import SrunLauncher
from suite.common.errors import ConfigError
from suite.config.load import load_config
from suite.rpc.launcher import Ticket
from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import HETSUITE, alive, until
from tests.support.harness import write_config

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("steps"), pytest.mark.usefixtures("cluster")]

SLURM_CONF = ["SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,disable_hetjob_steps"]
TWO = "-p train -N2 --gres=gpu:2 --mem=1G -n2 -c2 : -p infer -N1 --gres=gpu:3 --mem=1G -c3"
AWKWARD = 'it\'s "$HOME" `id` 100%j\n; exit 1 \\'
WORKER = f"""#!{sys.executable} -IS
import json, os, sys, time
path = os.path.join(os.path.dirname(sys.argv[0]), "..", "..", f"seen-{{os.environ['POOL']}}-{{os.getpid()}}")
with open(path, "w") as file:
    json.dump({{**os.environ, "pid": os.getpid(), "argv": sys.argv}}, file)
os.rename(path, path + ".json")
time.sleep(200)
"""


@contextlib.contextmanager
def allocation(options):
    granted = subprocess.run(["salloc", "--no-shell", *options.split()], capture_output=True, text=True, check=True)
    job = re.search(r"Granted job allocation (\d+)", granted.stderr)[1]
    try:
        yield job
    finally:
        slurm("scancel", job)
        assert_queue_empties()


@pytest.fixture
def load(tmp_path, tiny_model):
    (python := tmp_path / "my env" / "bin" / "python").parent.mkdir(parents=True)
    python.write_text(WORKER)
    python.chmod(0o755)

    def loaded(train=(), rollout=(), **shared):
        pools = {
            "train": {"gpus": 4, "nnodes": 2, "slurm": {"env": {"POOL": "train"}} | dict(train)},
            "rollout": {"gpus": 1, "slurm": {"partition": "infer", "env": {"POOL": "rollout"}} | dict(rollout)},
        }
        shared = {"python": tmp_path / "my env", "mem": "1G"} | shared
        return load_config(write_config(tmp_path, tiny_model(), recipe="grpo", slurm=shared, **pools))

    return loaded


def start(launcher, pool, folder):
    """Return srun, and what each of the new workers saw."""
    pattern = f"seen-{pool.name}-*.json"
    before = set(folder.glob(pattern))
    (srun,) = launcher.start(pool, Ticket("127.0.0.1", 1, "", pool.name, str(folder)), range(pool.gpus))
    until(lambda: len(set(folder.glob(pattern)) - before) == pool.gpus or srun.poll() is not None, 60)
    return srun, [json.loads(path.read_text()) for path in set(folder.glob(pattern)) - before]


def test_each_pool_has_its_own_surroundings(load, tmp_path, monkeypatch):
    (tmp_path / "init").mkdir()
    (tmp_path / "init" / "bash").write_text('module() { export LOADED="$*" TEXT=from-a-module; }')
    monkeypatch.setenv("MODULESHOME", str(tmp_path))
    monkeypatch.delenv("BASH_FUNC_module%%", raising=False)
    own = dict(
        modules="cuda/12.8 nccl",
        setup='export SCRATCH="/scratch/$SLURM_PROCID"',
        prefix=["env", f"PREFIXED={AWKWARD}"],
        srun_options=["--chdir=/usr"],
        interface="lo",
    )
    config = load(rollout=own, env={"TEXT": AWKWARD, "KEY": "s3cret"})
    with allocation(TWO) as job:
        launcher = SrunLauncher(config, job)
        (_, trainers), (srun, (sampler,)) = (start(launcher, pool, tmp_path) for pool in config.pools)
        assert "s3cret" not in " ".join(psutil.Process(srun.pid).cmdline())
    assert sorted(seen["SLURMD_NODENAME"] for seen in trainers) == ["n1", "n1", "n2", "n2"]
    assert all(seen["TEXT"] == AWKWARD and seen["KEY"] == "s3cret" for seen in (*trainers, sampler))
    expected = dict(LOADED="load cuda/12.8 nccl", SCRATCH="/scratch/0", PREFIXED=AWKWARD, NCCL_SOCKET_IFNAME="=lo")
    assert sampler.items() >= (expected | dict(PWD="/usr", GLOO_SOCKET_IFNAME="lo", SLURMD_NODENAME="n3")).items()
    assert not trainers[0].keys() & expected.keys()
    assert sampler["argv"][-1] == "suite.worker.process" and "HETSUITE_SETUP" not in sampler


def test_a_failed_setup_line_starts_no_worker(load, tmp_path):
    config = load(rollout={"setup": ["source /no/such/file", "true"]})
    with allocation(TWO) as job:
        srun, seen = start(SrunLauncher(config, job), config.pools[1], tmp_path)
    assert srun.poll() and not seen and "/no/such/file" in (tmp_path / "rollout-start.log").read_text()


def test_a_pool_starts_again_over_its_frozen_step(load, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: pwd.getpwnam("nobody").pw_uid)  # whose steps it looks for
    config = load()
    with allocation(TWO) as job:
        launcher = SrunLauncher(config, job)
        _, trainers = start(launcher, config.pools[0], tmp_path)
        srun, (old,) = start(launcher, config.pools[1], tmp_path)
        frozen = psutil.Process(old["pid"])
        frozen.suspend()
        os.killpg(srun.pid, signal.SIGKILL)  # Slurm never hears of it, and keeps the step
        _, (new,) = start(launcher, config.pools[1], tmp_path)
        assert new["CUDA_VISIBLE_DEVICES"] == old["CUDA_VISIBLE_DEVICES"] == "0,1,2"
        assert not alive([frozen]) and len(alive(psutil.Process(seen["pid"]) for seen in trainers)) == 4


def test_one_workers_death_ends_its_step(load, tmp_path):
    config = load()
    with allocation(TWO) as job:
        srun, (first, *_) = start(SrunLauncher(config, job), config.pools[0], tmp_path)
        os.kill(first["pid"], signal.SIGKILL)
        assert srun.wait(100)


def test_the_controller_listens_on_the_named_interface(load, monkeypatch):
    interfaces = psutil.net_if_addrs()
    fabric = next(entry for entry in interfaces["lo"] if entry.family == socket.AF_INET)._replace(address="127.0.0.9")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"lo": interfaces["lo"], "ib0": [fabric]})
    with allocation(TWO) as job:
        assert SrunLauncher(load(interface="ib0"), job).address == "127.0.0.9"
        assert SrunLauncher(load(train={"interface": "ib0"}), job).address == "127.0.0.1"  # the route to all nodes
        assert SrunLauncher(load(interface="ib7"), job).address == "127.0.0.1"  # a login node
        monkeypatch.setenv("SLURMD_NODENAME", "n1")
        with pytest.raises(ConfigError, match="ib7` has no IPv4 address on n1. Choose from lo, ib0"):
            SrunLauncher(load(interface="ib7"), job)


def test_shell_holds_the_shape_until_its_command_ends(load, capfd, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "999")  # as in another allocation
    script = 'echo "site=$HETSUITE_SITE"; squeue --noheader --jobs="$SLURM_JOB_ID" --format="%P %N %b"; exit 7'
    assert (
        shell(load(gpu_type="h100", python=sys.executable, rollout={"gpu_type": "a100"}), ["sh", "-c", script], "test")
        == 7
    )
    shown = capfd.readouterr().out
    assert re.search(r"site=/.*/slurm/test.yaml", shown)
    assert re.search(r"train n\[1-2\] \S*gpu:h100:2", shown) and re.search(r"infer n3 \S*gpu:a100:1", shown)
    assert_queue_empties()


def write_status(run, job_id, *workers):
    me = psutil.Process()
    owner = dict(host=socket.gethostname(), pid=me.pid, process_start=round(me.create_time() - psutil.boot_time()))
    listed = [dict(roles=roles, pool=roles[0], rank=rank, host=host, pid=100 + rank) for roles, rank, host in workers]
    (run / "status.json").write_text(json.dumps(dict(state="running", job_id=job_id, workers=listed, **owner)))


def test_attach_reaches_the_workers_node(tmp_path, capfd):
    probe = ["sh", "-c", 'echo "$(hostname) $HETSUITE_PID $CUDA_VISIBLE_DEVICES"; exit 3']
    with allocation(TWO) as job:
        write_status(tmp_path, job, (["train"], 0, "n1"), (["train"], 1, "n2"), (["rollout", "teacher"], 0, "n3"))
        assert attach(tmp_path, "train", 1, probe) == attach(tmp_path, "teacher", 0, probe) == 3
        assert capfd.readouterr().out.splitlines() == ["n2 101 0,1", "n3 100 0,1,2"]

        ours, theirs = pty.openpty()
        command = [HETSUITE, "attach", tmp_path, "--role", "rollout"]
        terminal = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"SHELL": "sh"}
        )
        shown = b""
        os.set_blocking(ours, False)

        def answered():
            nonlocal shown
            os.write(ours, b"tty -s && echo on-$(hostname)\n")
            with contextlib.suppress(BlockingIOError):
                shown += os.read(ours, 1 << 16)
            return b"on-n3" in shown

        until(answered, 60, pause=0.5)
        os.write(ours, b"exit 0\n")
        assert terminal.wait(60) == 0


def test_attach_to_a_local_run_and_its_refusals(tmp_path, capfd):
    with pytest.raises(ConfigError, match="not a run's folder"):
        attach(tmp_path, "train", 0, [])
    write_status(tmp_path, None, (["train"], 0, "here"), (["train"], 1, "here"))
    assert attach(tmp_path, "train", 1, ["sh", "-c", "echo $HETSUITE_PID"]) == 0 and capfd.readouterr().out == "101\n"
    for role, rank, message in (("rollout", 0, "--role one of train"), ("train", 2, "--rank from 0 to 1")):
        with pytest.raises(ConfigError, match=message):
            attach(tmp_path, role, rank, [])
    (tmp_path / "status.json").write_text('{"state": "completed"}')
    with pytest.raises(ConfigError, match="no workers now. It is completed"):
        attach(tmp_path, "train", 0, [])
