"""Putting together the Run that a recipe gets, over workers that have loaded their models."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping

from suite.batch.packing import TokenCosts
from suite.client.chat_model import ChatModel, Judge
from suite.client.episode_runner import FailedEpisodes, RolloutConfig
from suite.client.feed import Feed, Schedule
from suite.client.models import FrozenModel, Policy, Teachers
from suite.client.pipeline import Pipeline
from suite.client.reward_model import RewardModel
from suite.client.run import Run
from suite.client.sampling import Sampling
from suite.client.service import RolloutService
from suite.common.event_loop import EventLoop
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.controller.inputs import Inputs
from suite.data.image_processor import ImageProcessor
from suite.environments.endpoint import Endpoint
from suite.environments.toolbox import Toolbox
from suite.methods.method import Method
from suite.rewards.scoring import Rewards
from suite.rpc.fleet import Fleet
from suite.rpc.workers import Workers


@contextlib.contextmanager
def assemble(
    config: Config,
    workers: Workers,
    fleets: Mapping[str, Fleet] | None,
    inputs: Inputs,
    rewards: Rewards | None,
    method: Method,
    done: int,
    total: int,
) -> Iterator[Run]:
    """The workers have loaded the checkpoint of step `done`, of `total`. After a restart, a new Run is assembled.

    Without `fleets`, nothing can generate.
    """
    policy = Policy(config, workers, "policy", _costs(config, inputs, "policy"), version=done)
    teachers = [
        FrozenModel(config, workers, name, _costs(config, inputs, name))
        for name in config.algorithm.distilled or ["teacher"]
    ]
    teacher = Teachers(teachers) if config.algorithm.teacher_names else teachers[0]
    pipeline = Pipeline(workers, config.teacher_pool_samples)
    sampling_open = _open_sampling(config, workers, fleets, inputs, rewards, pipeline, total)
    with sampling_open as sampling, contextlib.closing(pipeline):
        feed = Feed(
            policy=policy,
            teacher=teacher if config.algorithm.distilled else None,
            pipeline=pipeline,
            schedule=Schedule(
                rows_per_step=config.rows_per_step,
                steps_per_round=config.algorithm.steps_per_round,
                rounds=config.algorithm.rounds_per_batch,
                batches_ahead=config.batches_ahead,
                partial=bool(config.sampling and config.sampling.partial_rollouts),
            ),
            sampling=sampling,
            method=method,
            spare_rows=inputs.data.train,
            teacher_names=config.algorithm.teacher_names,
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
    config: Config,
    workers: Workers,
    fleets: Mapping[str, Fleet] | None,
    inputs: Inputs,
    rewards: Rewards | None,
    pipeline: Pipeline,
    total_steps: int,
) -> Iterator[Sampling | None]:
    settings = config.sampling
    if not (settings and config.validation):
        yield None
        return
    with contextlib.ExitStack() as stack:
        toolbox = Toolbox(settings, inputs.toolkit, config.run.output_dir / "observations")
        stack.callback(toolbox.close)
        loop = stack.enter_context(contextlib.closing(EventLoop()))
        models = {}
        for name, own in (
            each for pool in config.pools for each in config.samplers_in(pool).items() if fleets is not None
        ):
            service = RolloutService(config, name, workers, (fleets or {}).get(name), loop)
            pipeline.further_checks.append(service.check)
            models[name] = _chat_model(config, own, name, inputs, service)

        endpoint = judge = None
        if settings.agent or "judge" in models:
            endpoint = Endpoint(settings.endpoint_host)
            loop.start(endpoint.start()).result()
            stack.callback(lambda: loop.start(endpoint.stop()).result())
        if endpoint and config.judge and "judge" in models:
            judge = stack.enter_context(endpoint.granted(Judge(models["judge"], config.judge.max_completion_length)))

        limit = settings.max_concurrent_episodes
        rollout_config = RolloutConfig(
            settings=settings,
            samples=config.algorithm.samples_per_row,
            seed=config.run.seed,
            max_length=inputs.max_length,
            system=config.data.system,
            dialogues=inputs.dialogues,
            toolbox=toolbox,
            endpoint=endpoint,
            places=asyncio.Semaphore(limit) if limit else contextlib.nullcontext(),
            failed=FailedEpisodes(most_in_a_row=config.batch.global_batch_size),
        )
        yield Sampling(
            config=rollout_config,
            models=models,
            tokenizer=inputs.tokenizer,
            loop=loop,
            check=pipeline.check,
            reward_functions=rewards,
            reward_model=_reward_model(config, workers, inputs),
            judge=judge,
            validation=config.validation,
            total_steps=total_steps,
        )


def _chat_model(config: Config, own: Config, name: str, inputs: Inputs, service: RolloutService) -> ChatModel:
    """`own` is the config that has this model as its policy."""
    assert config.sampling and own.vllm
    model = run_architecture(config, inputs.models[name])
    context = (own.uses_vllm and own.vllm.vllm_max_model_len) or model.max_positions
    tokenizer, images = inputs.tokenizer, _episode_images(config, inputs)
    if name == "judge" and inputs.judge_tokenizer:
        tokenizer = inputs.judge_tokenizer
        images = ImageProcessor(model.tower) if model.tower else f"the judge takes none: {model.why_no_images}"
    elif config.sampling.agent:
        context = min(context, inputs.max_length + config.sampling.max_completion_length)
    folder = config.run.output_dir / "observations"
    return ChatModel(config.model_sources[name], service, tokenizer, context, images, config.data, folder)


def _reward_model(config: Config, workers: Workers, inputs: Inputs) -> RewardModel | None:
    if not inputs.reward_tokenizer:
        return None
    tower = run_architecture(config, inputs.models["reward"]).tower
    return RewardModel(
        FrozenModel(config, workers, "reward", _costs(config, inputs, "reward")),
        inputs.reward_tokenizer,
        samples=config.algorithm.samples_per_row,
        system=config.data.system,
        processor=ImageProcessor(tower) if tower else None,
    )


def _episode_images(config: Config, inputs: Inputs) -> ImageProcessor | str:
    """The policy's processor, or why tools and environments can show no images."""
    if "reward" in inputs.models:
        return "`reward_model` reads only those of the rows"
    for name, folder in inputs.models.items():
        if name != "judge" and not (model := run_architecture(config, folder)).tower:
            return f"{config.models[name]} takes none: {model.why_no_images}"
    tower = run_architecture(config, inputs.models["policy"]).tower
    assert tower
    return ImageProcessor(tower)


def _costs(config: Config, inputs: Inputs, model: str) -> TokenCosts:
    return TokenCosts.of(run_architecture(config, inputs.models.get(model, inputs.models["policy"])))
