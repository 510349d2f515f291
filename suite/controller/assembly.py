"""Putting together the Run that a recipe gets, over workers that have loaded their models."""

import contextlib
from collections.abc import Iterator

from suite.batch.packing import TokenCosts
from suite.client.episode_runner import RolloutConfig
from suite.client.feed import Feed, Schedule
from suite.client.models import FrozenModel, Policy
from suite.client.pipeline import Pipeline
from suite.client.replicas import Replicas
from suite.client.reward_model import RewardModel
from suite.client.run import Run
from suite.client.sampling import Sampling
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.controller.inputs import Inputs
from suite.data.image_processor import ImageProcessor
from suite.environments.toolbox import Toolbox
from suite.methods.method import Method
from suite.rewards.scoring import Rewards
from suite.rpc.workers import Workers


@contextlib.contextmanager
def assemble(
    config: Config, workers: Workers, inputs: Inputs, rewards: Rewards | None, method: Method, done: int, total: int
) -> Iterator[Run]:
    """The workers have loaded the checkpoint of step `done`, of `total`. After a restart, a new Run is assembled."""
    policy = Policy(config, workers, "policy", _costs(config, inputs, "policy"), version=done)
    teacher = FrozenModel(config, workers, "teacher", _costs(config, inputs, "teacher"))
    pipeline = Pipeline(workers, config.teacher_pool_samples)
    with _open_sampling(config, workers, inputs, rewards, pipeline, total) as sampling, contextlib.closing(pipeline):
        feed = Feed(
            policy=policy,
            teacher=teacher if "teacher" in inputs.models else None,
            pipeline=pipeline,
            schedule=Schedule(
                rows_per_step=config.rows_per_step,
                steps_per_round=config.algorithm.steps_per_round,
                rounds=config.algorithm.rounds_per_batch,
                batches_ahead=config.batches_ahead,
            ),
            sampling=sampling,
            method=method,
            spare_rows=inputs.data.train,
        )
        yield Run(
            policy=policy,
            critic=Policy(config, workers, "critic", _costs(config, inputs, "critic"), version=done),
            reference=FrozenModel(config, workers, "reference", _costs(config, inputs, "reference")),
            teacher=teacher,
            sampler_correction=config.correction,
            state=method.state,
            _tokenizer=inputs.tokenizer,
            _feed=feed,
        )


@contextlib.contextmanager
def _open_sampling(
    config: Config, workers: Workers, inputs: Inputs, rewards: Rewards | None, pipeline: Pipeline, total_steps: int
) -> Iterator[Sampling | None]:
    if not (config.sampling and config.validation):
        yield None
        return
    replicas = {"policy": Replicas(config, workers)} if config.algorithm.samples else {}
    if config.algorithm.needs_teacher_states:
        replicas["teacher"] = Replicas(config, workers, "teacher")
    reward_model = None
    if inputs.reward_tokenizer:
        model = FrozenModel(config, workers, "reward", _costs(config, inputs, "reward"))
        tower = run_architecture(config, inputs.models["reward"]).tower
        reward_model = RewardModel(
            model,
            inputs.reward_tokenizer,
            samples=config.algorithm.samples_per_row,
            system=config.data.system,
            processor=ImageProcessor(tower) if tower else None,
        )
    vllm_limit = config.vllm.vllm_max_model_len if config.vllm and config.uses_vllm else None
    with contextlib.closing(Toolbox(config.sampling, config.run.output_dir / "observations")) as toolbox:
        rollout_config = RolloutConfig(
            settings=config.sampling,
            samples=config.algorithm.samples_per_row,
            seed=config.run.seed,
            max_length=inputs.max_length,
            context=vllm_limit or run_architecture(config, inputs.models["policy"]).max_positions,
            tokenizer=inputs.tokenizer,
            dialogue=inputs.dialogue,
            toolbox=toolbox,
            check=pipeline.check,
            images=_episode_images(config, inputs),
            max_pixels=config.data.max_pixels,
        )
        yield Sampling(
            config=rollout_config,
            replicas=replicas,
            reward_functions=rewards,
            reward_model=reward_model,
            system=config.data.system,
            validation=config.validation,
            total_steps=total_steps,
        )


def _episode_images(config: Config, inputs: Inputs) -> ImageProcessor | str:
    """The policy's processor, or why tools and environments can show no images."""
    if "reward" in inputs.models:
        return "`reward_model` reads only those of the rows"
    for name, folder in inputs.models.items():
        if not (model := run_architecture(config, folder)).tower:
            return f"{config.models[name]} takes none: {model.why_no_images}"
    tower = run_architecture(config, inputs.models["policy"]).tower
    assert tower
    return ImageProcessor(tower)


def _costs(config: Config, inputs: Inputs, model: str) -> TokenCosts:
    return TokenCosts.of(run_architecture(config, inputs.models.get(model, inputs.models["policy"])))
