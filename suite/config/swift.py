"""ms-swift's keys that have no setting here: which are harmless, and which must be refused."""

from typing import Any

ALIASES = {
    "rlhf_type": "recipe",
    "task_type": "recipe",
    "train_type": "tuner_type",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}

# These tune ms-swift's kernels, loaders or folders. They are accepted with a notice.
WITHOUT_EFFECT = frozenset(
    """
    add_version attention_backend attention_softmax_in_fp32 apply_rope_fusion bias_activation_fusion
    bias_dropout_fusion cross_entropy_fusion_impl cross_entropy_loss_fusion dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor finetune
    gradient_accumulation_fusion lazy_tokenize load_from_cache_file log_rollout_offpolicy_metrics manual_gc
    masked_softmax_fusion moe_grouped_gemm moe_permute_fusion moe_shared_expert_overlap
    moe_token_dispatcher_type no_save_rng offload_bridge packing padding_free recompute_modules
    save_safetensors tp_comm_overlap use_distributed_optimizer use_hf use_ray vllm_mode
    vllm_enable_prefix_caching vllm_enforce_eager vllm_gpu_memory_utilization vllm_max_model_len
    """.split()  # noqa: SIM905
)

# These would change the result. Each maps to the values that ask for what hetsuite does anyway, and a fix.
_REMOVE = "Remove it"
UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "async_generate": ((False,), _REMOVE),
    "delta": ((), _REMOVE),
    "expert_tensor_parallel_size": ((1,), "Spread experts with `expert_model_parallel_size`"),
    "external_plugins": (([],), "Name rewards in `reward_funcs` as file.py:function"),
    "f_divergence_type": (("reverse_kl",), _REMOVE),
    "fp16": ((False,), "Use `torch_dtype: bfloat16`"),
    "fp8_format": ((), "Use `torch_dtype: bfloat16`"),
    "freeze_aligner": ((), "Multimodal models are not supported"),
    "freeze_llm": ((), "Multimodal models are not supported"),
    "freeze_vit": ((), "Multimodal models are not supported"),
    "generation_batch_size": ((), "Set `steps_per_generation`: the batch is that times `global_batch_size`"),
    "max_lag": ((0,), _REMOVE),
    "max_pixels": ((), "Multimodal models are not supported"),
    "max_turns": ((1,), _REMOVE),
    "mcore_adapter": ((), "Run the same config again to resume"),
    "mcore_model": ((), "Give Hugging Face weights in `model`: they load without conversion"),
    "mcore_ref_model": ((), "Give Hugging Face weights in `ref_model`: they load without conversion"),
    "mrl_dims": ((), _REMOVE),
    "multi_turn_scheduler": ((), _REMOVE),
    "num_iterations": ((1,), _REMOVE),
    "repetition_penalty": ((1,), "The trainer could not score the penalised distribution"),
    "sync_ref_model": ((False,), _REMOVE),
    "template": ((), "The model's own chat template is used; `chat_template` names another"),
    "use_vllm": ((False,), "Only recipes that sample take it. Remove it"),
    "vllm_tensor_parallel_size": ((1,), "Only recipes that sample take it. Remove it"),
}
