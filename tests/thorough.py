"""The cases that only `tools/test --all` runs, so that CI stays under 30 minutes on two cores.

Each repeats a path that another case takes. They are regular expressions for the tests' ids.
"""

CASES = [
    # The same run with or without the strict check, which more than doubles its time
    r"test_lora_equals_peft\[(plain-(one|tp2)|strict-(?!one\]|tp2\]).*)\]",
    r"test_resuming_in_another_layout_equals_an_unbroken_run\[(plain-tp2-to-pp2|strict-(?!tp2-to-pp2).*)\]",
    r"test_the_auxiliary_loss_equals_transformers_for_each_layer_and_microbatch\[(plain-one|strict-.*ep2)\]",
    r"test_placement_changes_no_sample_and_the_sampler_follows_the_trainer\[strict",
    r"test_training_equals_transformers\[strict-(pp2-cp2-ep2|tp2-cp2|tp4|tp2-ep2|interleaved-dp2|pp4)",
    # Further layouts, placements and variants of a loss
    r"test_lora_equals_peft\[plain-(tp4|tp2-ep2|tp2-sp-apart)",
    r"test_resuming_in_another_layout_equals_an_unbroken_run\[plain-lora-grpo",
    r"test_dropout_replays_under_recomputation\[False",
    r"test_smollm_by_name_gives_transformers_logits\[1",
    r"test_every_placement_gives_the_same_losses_under_the_strict_check\[(cp2|rollout\+|train\+)",
    r"test_embedding_tables_of_different_size_meet_on_the_shared_tokens\[101-128",
    r"test_parts_not_in_use_leave_the_device.*('tuner_type|2, 'torch_dtype)",
    r"test_a_sampler_on_the_trainers_own_weights_samples_like_one_with_a_copy\[mixtral",
    r"test_ppo_equals_a_plain_implementation\[one",
    r"test_dpo_against_another_reference_equals_trl\[interleaved",
    r"test_every_sampler_gets_the_trainers_weights_within_two_buckets\[(qwen2-settings2|qwen3_moe-settings4|mixtral)",
    r"test_(preference|embedding|reranker)\.py.*\[(ipo|hinge|cosine|contrastive|pointwise)-(dp2|tp2-pp2)",
    r"test_(dpo|kto|reward_model)_equals_trl\[lora-cp2",
    r"test_every_recipe_ends_the_same_after_a_kill\[(?!grpo|sft)",
    r"test_samplers\.py.*\[vllm-(moe|lora)",
    r"test_gpu_check_passes_on_cpu\[layouts",
    # Further ways to start or end a job, each with several cold starts of torch
    r"test_run_inside_salloc\[colocated",
    r"test_the_job_ends_whole\[(scancel|worker killed)",
    r"test_three_components_distil",
    r"test_auto_never_falls_back_to_the_cpu",
    r"test_a_warning_and_a_lost_node_lead_to_successors",
]
