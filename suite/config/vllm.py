"""The settings of vLLM as the sampler."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from suite.config.settings import Count, Settings
from suite.models.architecture import Architecture

if TYPE_CHECKING:
    from suite.config.config import Config


class VllmSettings(Settings):
    use_vllm: bool = False
    vllm_tensor_parallel_size: Count = 1
    vllm_gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    vllm_max_model_len: Count | None = None
    vllm_max_num_seqs: Count | None = None
    vllm_enable_prefix_caching: bool = True
    vllm_enforce_eager: bool = False
    vllm_engine_kwargs: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults


def check_vllm(config: "Config", model: Architecture) -> None:
    """Refuse what vLLM would refuse only after the job has queued."""
