"""A real Recorder, fed with the records of an imaginary cluster on a clock of the test's own."""

import contextlib
import html
import re
import time
from unittest import mock

import yaml

from suite.common.json_log import JsonlLog
from suite.common.phases import phase
from suite.config.load import load_config
from suite.models.architecture import Architecture
from suite.rpc.messages import Hello
from suite.rpc.usage import Sample, Usage, Work
from suite.telemetry.accounting import roles_of
from suite.telemetry.recorder import Recorder

MODEL = Architecture("Llama", 100, 8, 16, 2, 2, 1, 4, 1e-5, 64, False, (), (None, None))
HEALTHY = dict(
    utilisation=0.9, memory_gib=61.5, power_watts=500.0, temperature_celsius=64.0, sm_clock_mhz=1900.0,
    memory_clock_mhz=2619.0, throttle_reasons=["power cap"], ecc_corrected=0, ecc_uncorrected=0,
    pcie_tx_mb_per_second=102.125, pcie_rx_mb_per_second=410.625, nvlink_tx_mb_per_second=31234.375,
    nvlink_rx_mb_per_second=31234.375, process_memory_gib=12.125, host_cpu=0.125, host_memory_gib=310.125,
)  # fmt: skip


def configure(folder, **settings):
    values = dict(recipe="grpo", model="some/model", dataset="some/rows", reward_funcs=["accuracy"], train_iters=10)
    values |= {"output_dir": str(folder / "run"), "telemetry_seconds": 0}
    (folder / "run" / "logs").mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(values | settings))
    return load_config(folder / "config.yaml")


def page_text(run):
    page = (run / "report.html").read_text().partition("</style>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?code>", "`", page))).split())


@contextlib.contextmanager
def simulate(config, done=0, job_id=None, pictures=False):
    cluster = Cluster(config)
    with (
        mock.patch.object(time, "perf_counter", lambda: cluster.now),
        contextlib.nullcontext() if pictures else mock.patch("suite.telemetry.report._draw", return_value={}),
        Recorder(config, job_id, cluster.said.append) as cluster.recorder,
    ):
        cluster.begin(done)
        yield cluster


class Cluster:
    def __init__(self, config):
        self.config, self.now, self.said = config, 1000.0, []
        self.log = JsonlLog(config.run.output_dir / "logging.jsonl")
        self.odd = {}  # by roles and rank: how many times as long it takes, and how its samples differ

    def begin(self, done):
        self.recorder.begin(MODEL, "bfloat16", done, self.config.run.train_iters)
        self.log.rewind(done)

    def command(self, role, name, seconds, ranks=None, flops=0.0):
        """The ranks work at once, each on a clock of its own, and the controller waits for the last."""
        pool, start = self.config.pool(role), self.now
        ranks = range(pool.gpus) if ranks is None else ranks
        oddities = [(*self.odd.get((roles_of(pool), rank), (1, {})), rank) for rank in ranks]
        with phase(name):
            for slowness, changes, rank in sorted(oddities, key=lambda each: each[0]):
                self.now = start + (took := seconds * slowness)
                clock = self.now + 12345 * rank
                work = Work(name, [(name, clock - took, clock)], {name: 2**35}, {"flops": flops}, took, 100)
                sample = Sample(clock, name, energy_joules=500 * took, **HEALTHY | changes)
                hello = Hello(pool.name, rank, rank % 8, f"node-{pool.name}-{rank // 8}", 1)
                self.recorder.receive(hello, Usage(clock, "NVIDIA H100 80GB HBM3", work, [sample]))

    def step(self, step, generate=6.0, train=2.0, reward=0.0, ranks=None, logged=True):
        row = {"step": step}
        with self.recorder.step(row):
            self.command("rollout", "generate", generate, ranks)
            with phase("reward"):
                self.now += reward
            self.command("train", "train", train, ranks, flops=0.4 * 989e12 * train)
            row |= {"loss": 1 / step, "reward": 1 - 1 / step, "tokens": 8000}
        if logged:
            self.record(row)
        return row

    def validate(self, step):
        self.command("rollout", "generate", 3)
        self.record({"step": step, "eval_reward": step / 100, "eval_time": 3.0})

    def record(self, row):
        self.log.append([row])
        self.recorder.log(row)
