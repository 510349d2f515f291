"""Each of doctor's checks passing and failing in real workers, and the same faults met by a run."""

import contextlib
import json
import os
import re
from importlib.util import find_spec

import pytest

from launchers.cli import doctor, hardware
from launchers.start.local import spawn, tickets_of
from suite.common.errors import ConfigError, RunError
from suite.controller.preflight import load_checked
from tests.support.harness import forking_launcher, train, write_config
from tests.support.planted_machine import build_nvml
from tests.support.vllm_env import VARIABLES, vllm_python

pytestmark = pytest.mark.slow

POOLS = ("train", "rollout")
PLANTED, GPU_BRANCHES = "tests.support.planted_machine", "tests.support.gpu_branches"
WITH_PLANTED = (
    "import pathlib, sys; from tests.support import planted_machine; from suite.worker import process; "
    "planted_machine.install(pathlib.Path(sys.argv[1])); process.main()"
)


@pytest.fixture
def examine(tmp_path, tiny_model, monkeypatch, capsys):
    """Gives doctor's output, and its error or None. Without settings it has no config."""
    monkeypatch.chdir(tmp_path)

    def run(probes=(), planted=None, vllm_environment=False, **settings):
        monkeypatch.setenv("PLANTED", json.dumps(planted or {}))

        def choose_launcher(config):
            launcher = stack.enter_context(forking_launcher(config, tmp_path, probes=[*probes]))
            fork = launcher.start

            def start(pool, ticket, ranks):
                if not (vllm_environment and pool.name == "rollout" and (config.uses_vllm or not settings)):
                    return fork(pool, ticket, ranks)
                command, variables = [vllm_python(), "-c", WITH_PLANTED, tmp_path], os.environ | VARIABLES
                return [spawn(command, each, 1, variables) for each in tickets_of(ticket, ranks)]

            launcher.start = start
            return launcher

        monkeypatch.setattr(doctor, "choose_launcher", choose_launcher)
        if settings:
            examiner = doctor.Doctor(*load_checked(write_config(tmp_path, tiny_model(), **settings), ()))
        else:
            examiner = doctor.Doctor.for_hardware(None)
        with contextlib.ExitStack() as stack:
            try:
                examiner.examine()
            except (ConfigError, RunError) as error:
                assert list(tmp_path.glob("hetsuite-doctor-*/train-0.log"))
                return capsys.readouterr().out, error
        assert not list(tmp_path.glob("hetsuite-doctor-*"))
        return capsys.readouterr().out, None

    return run


def verdicts(output):
    return {name: verdict for verdict, name in re.findall(r"^(ok|skipped|FAILED) +(.+? in \w+)", output, re.MULTILINE)}


def test_on_a_cpu_the_groups_are_timed_and_no_check_claims_to_pass(examine):
    output, error = examine()
    assert error is None
    assert re.search(r"train: 1 x CPU on .*\nrollout: 1 x CPU on .*\ntrain to rollout \(weights\): \S+ GB/s\n", output)
    assert "All groups formed and passed a test tensor." in output
    names = [f"{check} in {pool}" for check in ("driver", "compiler", "kernels", "NCCL memory") for pool in POOLS]
    assert verdicts(output) == dict.fromkeys([*names, "vLLM in rollout"], "skipped")


def test_a_sound_machine_passes(examine):
    output, error = examine([GPU_BRANCHES, PLANTED], {"outside_gib": [0.5, 1.75]}, gpus=2)
    assert error is None, output
    assert verdicts(output).items() >= {f"{name} in train": "ok" for name in ("compiler", "kernels")}.items()
    assert "were not checked" not in output
    allowed = 2 + 2 * 0.625  # the context, the pool's group and the data-parallel one
    assert re.search(rf"ok +NCCL memory in train: NCCL took 1.2 GiB.* 1.8 GiB; `plan` allows {allowed:.1f} GiB", output)


def test_it_goes_on_after_each_failure_and_names_each_fix(examine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    planted = {"wrong_kernel": True, "outside_gib": [0.5, 9]}
    output, error = examine([GPU_BRANCHES, PLANTED], planted, recipe="grpo", use_vllm=True)
    assert type(error) is RunError
    assert "compiler in train, kernels in train, NCCL memory in train, vLLM in train." in str(error)
    assert re.search(r"FAILED  compiler in train on \S+: No C compiler.*Install gcc", output)
    assert re.search(r"FAILED  kernels .*flash_attention differs from its plain version.*version of torch", output)
    assert re.search(r"FAILED  NCCL memory .*NCCL took 8.5 GiB.*keep 7.0 GiB more free", output)
    cause = "built for GPUs.*Run on a machine" if find_spec("vllm") else r"cannot import vLLM.*hetsuite\[vllm\]"
    assert re.search(f"FAILED  vLLM .*{cause}", output)


def test_an_old_driver_is_named_though_no_group_can_form(examine, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    output, error = examine([PLANTED], {"nvml": build_nvml(tmp_path)}, gpus=1)
    assert type(error) is ConfigError and "device: cpu" in str(error)
    for text in (output, str(error)):
        assert re.search(r"driver 570.86.15, for CUDA 12.*built for CUDA 13.0.*driver 580.*pip install torch==", text)
    skipped = {f"{name} in train": "skipped" for name in ("kernels", "NCCL memory", "vLLM")}
    assert verdicts(output) == {"driver in train": "FAILED", "compiler in train": "ok"} | skipped


@pytest.mark.parametrize(("visible", "device"), [("", "auto"), ("0", "cpu")])
def test_the_cpu_can_still_be_chosen_beside_unusable_gpus(examine, tmp_path, monkeypatch, visible, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    output, error = examine([PLANTED], {"nvml": build_nvml(tmp_path)}, device=device)
    assert error is None and "train: 1 x CPU" in output


def test_a_run_without_a_compiler_says_so_once(tmp_path, tiny_model, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    train(tmp_path, tiny_model(head_dim=8), probes=[GPU_BRANCHES], torch_dtype="bfloat16", gpus=2, train_iters=1)
    for text in (capsys.readouterr().out, (tmp_path / "run" / "logs" / "controller.log").read_text()):
        assert len(re.findall(r"Note: train rank \d .*No C compiler", text)) == 1


@pytest.mark.vllm
def test_an_installed_vllm_is_tried_and_leaves_no_step_under_way(examine, tmp_path):
    output, error = examine(planted={"vllm_schedules_ahead": True}, vllm_environment=True)
    assert error is None and verdicts(output)["vLLM in rollout"] == "ok", output
    assert (tmp_path / "steps-under-way").read_text().split() == ["0", "0"]


@pytest.mark.vllm
@pytest.mark.thorough
def test_a_vllm_that_keeps_its_old_weights_fails(examine):
    settings = dict(recipe="grpo", use_vllm=True, rollout={"gpus": 2}, vllm_tensor_parallel_size=2)
    output, error = examine(planted={"vllm_keeps_first_weights": True}, vllm_environment=True, **settings)
    assert "vLLM in rollout" in str(error)
    gap = re.search(r"FAILED  vLLM .*after a weight update, .* log-probabilities (\S+) away", output)
    assert gap and float(gap[1]) > 0.5, output


@pytest.mark.parametrize(
    ("components", "pools"),
    [
        ([(1, 1)], [("train", 1)]),
        ([(2, 3)], [("train", 4), ("rollout", 2)]),
        ([(2, 8), (1, 4), (1, 2)], [("train", 16), ("rollout", 4), ("teacher", 2)]),
    ],
)
def test_without_a_config_all_the_hardware_is_in_pools(monkeypatch, components, pools):
    monkeypatch.setattr(hardware, "_components", lambda: components)
    for use_vllm in (False, True):
        config = hardware.config_for_hardware(None, use_vllm)
        assert [(pool.name, pool.gpus) for pool in config.pools] == pools
        assert config.uses_vllm == use_vllm
        assert config.algorithm.needs_teacher_states == (len(pools) == 3)
