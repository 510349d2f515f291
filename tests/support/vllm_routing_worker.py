"""A worker whose vLLM reports its experts on a CPU. Run it in vLLM's environment, in place of suite.worker.process.

vLLM 0.32 does that only from its V2 model runner, which needs Triton. Here the V1 runner makes the same three calls.
The capture, the store of cached prefixes, the scheduler's part and the outputs are vLLM's own.
"""

from types import SimpleNamespace

import numpy as np

from suite.rollout import vllm_routing
from suite.worker import process


def connect_the_v1_runner():
    from vllm.config import VllmConfig
    from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner as Runner

    initialize, execute, sample = Runner.initialize_kv_cache, Runner.execute_model, Runner.sample_tokens

    def initialize_kv_cache(runner, *args, **options):
        initialize(runner, *args, **options)
        runner.routing = get_aux_output_connector(runner.model, runner.vllm_config, runner.kv_cache_config)

    def execute_model(runner, schedule, *args):
        runner.routing.begin_step(schedule.aux_output_connector_metadata)
        runner.scheduled = schedule.num_scheduled_tokens
        return execute(runner, schedule, *args)

    def sample_tokens(runner, *args):
        requests = list(runner.input_batch.req_ids)
        batch = SimpleNamespace(
            req_ids=requests,
            query_start_loc_np=np.cumsum([0, *(runner.scheduled[request] for request in requests)]),
            num_computed_tokens_np=runner.input_batch.num_computed_tokens_cpu[: len(requests)].copy(),
        )
        output = sample(runner, *args)
        if pending := runner.routing.prepare_output(batch):
            pending.routed_experts = pending.routed_experts_gpu.numpy()
            pending.num_sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
            pending.num_rejected = np.zeros(len(requests), int)
            output.aux_output_connector_output = runner.routing.process_output(pending)
        return output

    Runner.initialize_kv_cache = initialize_kv_cache
    Runner.execute_model = execute_model
    Runner.sample_tokens = sample_tokens
    VllmConfig._verify_aux_output_compatibility = lambda _: None
    return True


if __name__ == "__main__":
    vllm_routing._uses_v2_runner = connect_the_v1_runner  # which is called just before the engine starts
    process.main()
