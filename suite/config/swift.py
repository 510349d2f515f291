"""ms-swift's keys that have no setting here: which are harmless, and which must be refused."""

from typing import Any

ALIASES = {
    "rlhf_type": "recipe",
    "task_type": "recipe",
    "train_type": "tuner_type",
    "sapo_temperature_pos": "tau_pos",  # TRL's names
    "sapo_temperature_neg": "tau_neg",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}

# These tune ms-swift's kernels, loaders, logs or folders. They are accepted with a notice.
WITHOUT_EFFECT = frozenset(
    """
    accumulate_allreduce_grads_in_fp32 add_version align_grad_reduce align_param_gather apply_rope_fusion
    attention_backend attention_softmax_in_fp32 batch_p2p_comm bias_activation_fusion bias_dropout_fusion
    bridge_backend check_model cp_comm_type cross_entropy_fusion_impl cross_entropy_loss_fusion
    dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
    ddp_backend ddp_timeout finetune gradient_accumulation_fusion language_model_only
    lazy_tokenize load_from_cache_file log_entropy log_rollout_offpolicy_metrics manual_gc manual_gc_eval
    manual_gc_steps masked_softmax_fusion max_shard_size mlp_padding_free model_type moe_enable_deepep
    moe_grouped_gemm moe_permute_fusion moe_shared_expert_overlap moe_token_dispatcher_type
    move_model_batches nccl_comm_warmup no_load_rng no_save_rng offload_bridge overlap_p2p_comm packing padding_free
    recompute_modules save_safetensors teacher_model_type tensorboard_dir tensorboard_queue_size tp_comm_overlap
    use_cpu_initialization use_distributed_optimizer use_hf use_ray vit_attn_impl vit_gradient_checkpointing
    vllm_disable_cascade_attn vllm_enable_lora vllm_enable_prefix_caching vllm_enforce_eager
    vllm_gpu_memory_utilization vllm_limit_mm_per_prompt vllm_max_model_len vllm_mm_processor_cache_gb vllm_mode
    wandb_log_unique_prompts
    """.split()  # noqa: SIM905
)

# These would change the result. Each maps to the values that ask for what hetsuite does anyway, and a fix.
_REMOVE = "Remove it"
_BFLOAT16 = "Use `torch_dtype: bfloat16`"
_FLOAT32 = "Gradients and the optimizer's state are float32. Remove it"
_LORA = "Train all weights, or use `tuner_type: lora` with `target_modules` and `modules_to_save`"
_MERGE = "Merge the adapter into a model first, and name that"
_TOOLS = "Use `tools` or `environment`: docs/tools.md shows how"
_SERVER = "vLLM runs inside the job: give the rollout block `gpus`"
_SPLIT = "Use `decoder_first_pipeline_num_layers` and `decoder_last_pipeline_num_layers`"
UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "ENV": (({},), "Put variables in `slurm.env`"),
    "account_for_embedding_in_pipeline_split": ((False,), _SPLIT),
    "account_for_loss_in_pipeline_split": ((False,), _SPLIT),
    "adapters": (([],), _MERGE),
    "async_generate": ((False,), "Set `max_lag: 1`"),
    "calculate_per_token_loss": ((True,), "The recipe and its `loss_type` say how the loss is averaged. Remove it"),
    "completion_length_limit_scope": (("total",), "`max_completion_length` covers a whole episode. Remove it"),
    "exp_avg_dtype": (("fp32",), _FLOAT32),
    "exp_avg_sq_dtype": (("fp32",), _FLOAT32),
    "expert_tensor_parallel_size": ((1,), "Spread experts with `expert_model_parallel_size`"),
    "external_plugins": (([],), "Name each reward in `reward_funcs`, as file.py:function or file.py:Class"),
    "f_divergence_type": (("reverse_kl",), _REMOVE),
    "fp16": ((False,), _BFLOAT16),
    "fp4_format": ((), _BFLOAT16),
    "fp8_format": ((), _BFLOAT16),
    "freeze_parameters": (([],), _LORA),
    "freeze_parameters_ratio": ((0,), _LORA),
    "freeze_parameters_regex": ((), _LORA),
    "gym_env": ((), _TOOLS),
    "hub_token": ((), "Log in with `hf auth login`, and keep tokens out of configs"),
    "lora_bias": (("none",), _REMOVE),
    "main_grads_dtype": (("fp32",), _FLOAT32),
    "main_params_dtype": (("fp32",), _FLOAT32),
    "mcore_adapter": ((), "Run the same config again to resume"),
    "mcore_model": ((), "Give Hugging Face weights in `model`: they load without conversion"),
    "mcore_ref_model": ((), "Give Hugging Face weights in `ref_model`: they load without conversion"),
    "moe_expert_capacity_factor": ((), "No token is dropped. Remove it"),
    "moe_z_loss_coeff": ((0,), _REMOVE),
    "mrl_dims": ((), _REMOVE),
    "mtp_num_layers": ((0,), _REMOVE),
    "multi_turn_scheduler": ((), _TOOLS),
    "no_load_optim": ((False,), "Start from the checkpoint as `model`, with a new `output_dir`"),
    "num_generations_eval": ((), "Validation samples `num_generations` completions. Remove it"),
    "num_iterations": ((1,), "Only `grpo` takes it. Remove it"),
    "off_policy_sequence_mask_delta": ((), "`rollout_importance_sampling_mode: sequence_mask` comes nearest"),
    "optimizer": (("adam",), "The optimizer is AdamW. Remove it"),
    "optimizer_offload_fraction": ((1,), "`optimizer_cpu_offload: true` moves all of the state. Remove it"),
    "pipeline_model_parallel_layout": ((), _SPLIT),
    "ref_adapters": (([],), _MERGE),
    "repetition_penalty": ((1,), "The trainer could not score the penalised distribution"),
    "router_replay_mode": ((), "Recipes that sample take R3 and disabled"),
    "sync_ref_model": ((False,), "This recipe has no reference. Remove it"),
    "teacher_model_server": ((), "The teacher runs inside the job: give the teacher block `model` and `gpus`"),
    "template": ((), "The model's own chat template is used; `chat_template` names another"),
    "top_entropy_quantile": ((1,), "Only `grpo` takes it. Remove it"),
    "trainable_parameters": (([],), _LORA),
    "use_gym_env": ((False,), _TOOLS),
    "use_megatron_fsdp": ((False,), "Split the model with `tensor_model_parallel_size` or a pipeline"),
    "use_precision_aware_optimizer": ((False,), _FLOAT32),
    "use_rslora": ((False,), "Multiply `lora_alpha` by the square root of `lora_rank` instead"),
    "use_vllm": ((False,), "Only recipes that sample take it. Remove it"),
    "vllm_server_base_url": ((), _SERVER),
    "vllm_server_host": ((), _SERVER),
    "vllm_server_port": ((), _SERVER),
    "vllm_tensor_parallel_size": ((1,), "Only recipes that sample take it. Remove it"),
}
