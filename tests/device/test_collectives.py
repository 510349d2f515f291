"""The replay of collectives catches planted faults. The layouts' own tests replay their runs too."""

import pytest
import torch

from tests.support import collectives, nccl_replay
from tests.support.harness import layout, train
from tests.support.nccl_replay import CollectiveFault

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def distilled(tmp_path_factory, tiny_model):
    """Three pools, both links, experts and a save of the optimizer."""
    settings = dict(recipe="gkd", lmbda=1, teacher_model=tiny_model("llama"), teacher={"gpus": 1}, rollout={"gpus": 1})
    settings["replica_failover"] = False
    folder = tmp_path_factory.mktemp("distilled")
    return train(folder, tiny_model("qwen3_moe"), probes=[collectives.PROBE], **settings, **layout(dp=2, ep=2))


@pytest.fixture
def record(distilled):
    return nccl_replay.read_record(distilled.folder)


def place_of(launches, *kinds):
    """Of the first such operation after the start."""
    return next(place for place, (first, *_) in enumerate(launches) if first["kind"] in kinds and not first["starting"])


def test_both_links_and_a_save_replay(distilled, record):
    assert nccl_replay.check(distilled) == sum(len(launch) for launches in record.values() for launch in launches)
    seen = {(each["communicator"], each["kind"]) for launch in record["train-0"] for each in launch}
    assert {("weights link", "broadcast"), ("teacher link", "broadcast"), ("teacher link", "recv")} <= seen
    assert ("train group 0", "gather") in seen  # the checkpoint's plan


def test_a_swap_is_caught(record):
    launches = record["train-1"]
    place = max(
        place for place, (first, *_) in enumerate(launches) if first["kind"] in ("alltoall_base", "all_to_all_single")
    )
    launches[place + 1], launches[place] = launches[place], launches[place + 1]  # with the gradients' reduction
    with pytest.raises(CollectiveFault, match="deadlock"):
        nccl_replay.replay(record)


def test_a_missing_call_is_caught(record):
    del record["teacher-0"][place_of(record["teacher-0"], "send")]
    with pytest.raises(CollectiveFault, match="deadlock|disagree"):
        nccl_replay.replay(record)


@pytest.mark.parametrize(
    ("kinds", "change", "message"),
    [
        (["allreduce"], {"sizes": [12345]}, "disagree on sizes"),
        (["recv"], {"sizes": [12345]}, "disagree on sizes"),
        (["allreduce"], {"dtypes": ["float16"]}, "disagree on dtypes"),
        (["allreduce"], {"dtypes": ["int16"]}, "a type that NCCL lacks"),
        (["allreduce"], {"reduction": "MIN"}, "disagree on reduction"),
        (["allreduce"], {"kind": "barrier"}, "disagree on kind"),
        (["broadcast"], {"root": 1}, "disagree on root"),
        (["alltoall_base", "all_to_all_single"], {"sends": [1, 12345]}, "disagree on splits"),
    ],
)
def test_a_mismatch_is_caught(record, kinds, change, message):
    launches = record["train-1"]
    launches[place_of(launches, *kinds)][0].update(change)
    with pytest.raises(CollectiveFault, match=message):
        nccl_replay.replay(record)


def test_a_strided_tensor_is_caught(record):
    launches = record["train-1"]
    strided = collectives.describe("allreduce", ([torch.zeros(4, 4)[:, 0]],), ranks=2)
    launches[place_of(launches, "allreduce")][0].update(strided)
    with pytest.raises(CollectiveFault, match="not contiguous"):
        nccl_replay.replay(record)


def test_a_late_a_needless_and_an_unplanned_communicator_are_caught(distilled, record):
    launches = record["train-0"]
    name = launches[place_of(launches, "alltoall_base", "all_to_all_single")][0]["communicator"]

    def without(starting):
        def kept(first, *_):
            return (first["communicator"], first["starting"]) != (name, starting)

        return {worker: [launch for launch in launches if kept(*launch)] for worker, launches in record.items()}

    with pytest.raises(CollectiveFault, match="after its models began to load"):
        nccl_replay.check_communicators(without(starting=True), distilled.config)
    with pytest.raises(CollectiveFault, match="never uses"):
        nccl_replay.check_communicators(without(starting=False), distilled.config)
    launches.insert(0, [launches[0][0] | {"communicator": "another"}])
    with pytest.raises(CollectiveFault, match="the plan counts"):
        nccl_replay.check_communicators(record, distilled.config)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", layout(pp=3, vpp=2), marks=pytest.mark.thorough, id="three-interleaved-stages"),
        pytest.param("qwen3_moe", layout(cp=2, moe_aux_loss_coeff=0.01), marks=pytest.mark.thorough, id="balance"),
        pytest.param("qwen3", layout(pp=2, recipe="ppo", rollout={"gpus": 2}), marks=pytest.mark.thorough, id="ppo"),
        pytest.param(
            "qwen3", layout(recipe="grpo", rollout={"gpus": 1}, replica_failover=False), id="weights-in-place"
        ),
    ],
)
def test_further_uses_of_groups_replay(tmp_path, tiny_model, family, settings):
    model = tiny_model(family, num_hidden_layers=6)
    assert nccl_replay.check(train(tmp_path, model, probes=[collectives.PROBE], train_iters=1, **settings))
