"""The command line of tools/cost, and its named cases."""

import argparse
import contextlib
import json
import logging
import sys
import tempfile
from pathlib import Path

from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from tests.support import real_size
from tests.support.cost.report import ASSUMPTIONS, describe

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
_SFT = "dataset: org/rows\nmodel: Qwen/Qwen3-8B\ngpus: 1\nmax_length: 8193\nglobal_batch_size: 64\n"
_SHORT = "max_length=196 max_completion_length=2000 max_tokens_per_microbatch=8196"
# The 30B example without its pipeline.
ONE_STAGE = (
    "train.pipeline_model_parallel_size=1 train.expert_model_parallel_size=8 "
    "train.decoder_first_pipeline_num_layers=null train.decoder_last_pipeline_num_layers=null"
)
# An example, or plain SFT, and its overrides.
CASES = {name: (name, "") for name in real_size.EXAMPLES} | {
    "sft": ("sft", ""),
    "0.6b": ("sft", "model=Qwen/Qwen3-0.6B"),
    "8b-lora": ("sft", "tuner_type=lora"),
    "8b-sft": ("sft", "gpus=16 tensor_model_parallel_size=2 sequence_parallel=true"),
    "8b": ("qwen3_8b_grpo", _SHORT),
    "8b-16k": ("qwen3_8b_grpo", "train.tensor_model_parallel_size=4 max_length=385 max_completion_length=16000"),
    "gkd": (
        "qwen3_32b_to_8b",
        "train.gpus=8 train.tensor_model_parallel_size=2 max_length=193 max_completion_length=8000",
    ),
    "30b": ("qwen3_30b_a3b_grpo", _SHORT),
    "30b-tp4": ("qwen3_30b_a3b_grpo", f"{ONE_STAGE} train.tensor_model_parallel_size=4"),
}


@contextlib.contextmanager
def loaded(source, overrides=()):
    """The config and the models of a case or a file. A case finds its models' shapes without the hub."""
    if source not in CASES:
        if not Path(source).is_file():
            raise ConfigError(f"{source} is neither a file nor a case. The cases are {', '.join(CASES)}.")
        yield load_checked(Path(source), overrides)
        return
    name, own = CASES[source]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        real_size.write_models(Path(folder))
        Path("case.yaml").write_text(_SFT if name == "sft" else (CONFIGS / f"{name}.yaml").read_text())
        yield load_checked(Path("case.yaml"), [*own.split(), *overrides])


def main(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help=f"a config file, or a case: {', '.join(CASES)}")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--pool", choices=("train", "teacher"), help="by default, both")
    parser.add_argument("--decode", type=int, metavar="LENGTH", help="count the built-in sampler, at this mean length")
    parser.add_argument("--stage", type=int, default=0, help="the pipeline stage")
    parser.add_argument("--microbatches", type=int, help="how many to run; by default enough to fill the pipeline")
    parser.add_argument("--operations", action="store_true", help="list each operation")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args()
    source = options.config
    if Path(source).resolve().parent == CONFIGS and Path(source).stem in real_size.EXAMPLES:
        source = Path(source).stem
    try:
        with loaded(source, options.overrides) as (config, models), contextlib.redirect_stdout(sys.stderr):
            pools = _decode(config, models, options) if options.decode else _measure_pools(config, models, options)
    except ConfigError as error:
        parser.exit(2, f"{error}\n")
    if options.decode:
        print(json.dumps(pools, indent=2))
    elif options.json:
        print(json.dumps({"assumed": ASSUMPTIONS, "pools": pools}, indent=2))
    else:
        print(describe(pools, options.operations))


def _decode(config, models, options):
    from tests.support.cost.decoding import measure  # it imports torch

    if not config.sampling:
        raise ConfigError("this config samples nothing. Leave out --decode.")
    return measure(config, models["policy"], options.decode)


def _measure_pools(config, models, options):
    from tests.support.cost.rank import measure  # it imports torch

    logging.disable(logging.WARNING)
    roles = {options.pool} if options.pool else {"train", "teacher"}
    pools = [pool for pool in config.pools if roles & set(pool.roles)]
    if not pools:
        raise ConfigError(f"this config has no {options.pool}. Leave out --pool.")
    return {pool.name: measure(config, models, pool, options.stage, options.microbatches) for pool in pools}
