"""Other tools' flags for features that longspan lacks.

Each is refused with a remedy, unless its value describes what longspan does anyway, as `--streaming false` does.
"""

# Each remedy, and the flags that get it. `name=a,b` means that the values a and b are accepted. `name_*` is a wildcard.
_REMEDIES = {
    # The model
    "The model's own chat template is used. For another, give --chat_template FILE": (
        "template=default,auto agent_template response_prefix chat_template_path"
    ),
    "The chat template decides how reasoning is kept. See --enable_thinking, --split_turns and --loss_scale": (
        "preserve_thinking add_non_thinking_prefix disable_ignore_empty_think"
    ),
    "The language model is always trained. Leave it out": "freeze_llm=false",
    "Change the model in transformers, save it, and give that folder as --model": (
        "new_special_tokens init_strategy model_kwargs model_init_kwargs"
    ),
    "Each rank uses one device. For a large model use --shard full, --tp_size, --offload_weights or --quant_bits": (
        "device_map max_memory pipeline_model_parallel_size=1 expert_model_parallel_size=1 parallelism_config"
    ),
    "To use the CPU, set CUDA_VISIBLE_DEVICES to nothing": "use_cpu=false no_cuda=false",
    "Use --shard optimizer or --shard full": "fsdp=false fsdp_config accelerator_config",
    "Start the ranks with NPROC_PER_NODE and NNODES, or with torchrun": "use_ray=false ray_exp_name device_groups",
    "The weights are quantised by bitsandbytes as the model loads. Use --quant_bits 4 or 8": (
        "hqq_axis load_in_4bit=false load_in_8bit=false quant_n_samples quant_batch_size group_size"
    ),
    # What is trained
    "Adapters are always made with PEFT. Use --tuner_type": "tuner_backend=peft use_swift_lora=false use_peft=true",
    "The engine runs only LoRA adapters. Use --tuner_type lora": (
        "adalora_* boft_* vera_* fourier_* reft_* llamapro_* adapter_act adapter_length"
    ),
    "Make such an adapter with PEFT, and train it under transformers' Trainer with longspan.prepare": (
        "lora_bias=none init_weights=true lora_ga_* lorap_lr_ratio"
    ),
    "Name the modules with --target_modules": "target_regex",
    "Use --modules_to_save to train some modules whole, or freeze them in Python and use longspan.prepare": (
        "freeze_parameters freeze_parameters_regex freeze_parameters_ratio=0 trainable_parameters "
        "trainable_parameters_regex lisa_activated_layers=0 lisa_step_interval"
    ),
    "GaLore projects the layers' matrices in the standard way. For smaller state, add --optim adamw_8bit": (
        "galore_target_modules galore_proj_type=std galore_optim_per_parameter=false galore_with_embedding=false "
        "galore_quantization=false galore_proj_quant=false galore_proj_bits galore_proj_group_size "
        "galore_cos_threshold galore_gamma_proj galore_queue_size optim_target_modules"
    ),
    "Use --optim adamw, adamw_8bit or sgd": "optimizer optim_args adafactor=false",
    "The loss is plain cross-entropy. For another, write it with longspan.token_logprobs": (
        "label_smoothing_factor=0 neftune_noise_alpha=0 enable_dft_loss=false is_binary_loss_scale"
    ),
    "Give each channel as a --val_dataset, which then gets a loss of its own": "enable_channel_loss=false channels",
    "Only rewards can be plug-ins. In Python, longspan.sft takes callbacks= and any datasets.Dataset": (
        "callbacks custom_register_path custom_dataset_info decision_*"
    ),
    # Data and steps
    "Give the files as --dataset. Their tokens are cached automatically, and `longspan data` fills the cache": (
        "cached_dataset cached_val_dataset to_cached_dataset=false template_mode"
    ),
    "Data of any size is read from a cache on disk. Leave the flag out. To sample N rows, write NAME#N": (
        "streaming=false val_dataset_sample"
    ),
    "Delete the data set from the hub's cache to fetch it again": "download_mode=reuse_dataset_if_exists",
    "Use --columns to give columns their roles": "disable_auto_column_mapping=false dataset_text_field=text",
    "By default, only replies are trained on. See --loss_scale": "assistant_only_loss=true completion_only_loss=true",
    "Give the data as --dataset or --val_dataset": "load_data_args=false",
    "Use --max_length, which also sets the length of a pack": "packing_length",
    "Use --dataset_shuffle": "train_sampling_strategy=random",
    "No row is dropped, and a short last step is weighted correctly. Leave it out": "dataloader_drop_last=false",
    "Use --num_train_epochs or --max_steps": "max_epochs",
    "Use --per_device_train_batch_size and --gradient_accumulation_steps": "global_batch_size",
    'Use --lr_scheduler_type cosine_with_min_lr with --lr_scheduler_kwargs {"min_lr": X}': "min_lr",
    "Some GPU kernels add numbers in no fixed order. --seed makes everything else repeatable": "full_determinism=false",
    # Validating, saving and reporting
    "Validation measures the loss. For replies and their scores, run `longspan eval` on a checkpoint": (
        "predict_with_generate=false generation_max_length generation_num_beams generation_config metric eval_metric"
    ),
    "For benchmarks, export the model and score it with lm-eval. `longspan eval` takes your own --val_dataset": (
        "eval_use_evalscope=false eval_dataset eval_dataset_args eval_limit eval_generation_config extra_eval_args "
        "eval_backend eval_output_dir eval_num_proc eval_url local_dataset"
    ),
    "Use --eval_steps": "eval_delay=0 eval_interval eval_iters",
    "Use --save_steps": "save_interval",
    "To start from the weights alone, give the checkpoint as --adapters, or a whole model as --model": (
        "resume_only_model=false ignore_data_skip=false"
    ),
    "Use --save_only_model": "no_save_optim=false no_save_rng=false",
    "Only one machine saves checkpoints. Give an --output_dir that all machines can read": "save_on_each_node=false",
    "Train first, and then run `longspan export --adapters RUN --push_to_hub true --hub_model_id NAME`": (
        "push_to_hub=false hub_model_id hub_private_repo hub_strategy hub_always_push=false hub_revision commit_message"
    ),
    "Set HF_TOKEN or MODELSCOPE_API_TOKEN, which keeps the token out of the run's files": "hub_token",
    "Set SWANLAB_API_KEY, which keeps the key out of the run's files": "swanlab_token",
    "Set SWANLAB_WORKSPACE or SWANLAB_MODE": "swanlab_workspace swanlab_mode=cloud,online",
    "For a message when a run ends, follow --events_file, or pass callbacks= in Python": (
        "swanlab_notification_method swanlab_webhook_url swanlab_secret swanlab_sender_email swanlab_receiver_email "
        "swanlab_smtp_server swanlab_smtp_port swanlab_email_language swanlab_lark_webhook_url swanlab_lark_secret"
    ),
    "Use --report_to wandb, swanlab, mlflow or tensorboard": "trackio_*",
    # Other commands
    "To merge an adapter, run `longspan export`": "merge_lora=false",
    "To serve a model with another engine, first export it with `longspan export`": (
        "infer_backend=pt,transformers vllm_* sglang_* lmdeploy_* host port api_key served_model_name owned_by "
        "ssl_keyfile ssl_certfile max_logprobs log_interval verbose"
    ),
    "`infer` has no beams, and stops as the model's generation_config.json says. For more, export and serve it": (
        "num_beams=1 stop_words logprobs=false top_logprobs structured_outputs_regex min_p"
    ),
    "Models are read and written in transformers' format. Convert an export with the other tool": (
        "to_mcore=false to_hf mcore_model mcore_adapter test_convert_precision=false "
        "test_convert_dtype thread_count save_missing_weights"
    ),
    "Forward the port with ssh, or use --server_name with --login": "share=false",
    "Download that revision, and give its folder as --ref_model": "ref_model_revision",
    "`rlhf` trains with a single loss and lacks this setting. Use TRL's trainer with longspan.prepare": (
        "ld_alpha discopop_tau loss_weights sync_ref_model=false ref_model_sync_steps ref_model_mixup_alpha"
    ),
    "`rlhf` samples replies itself, without a server or tools, and lacks this setting. Leave it out, or use TRL": (
        "use_vllm=false teacher_adapters teacher_deepspeed teacher_model_* reward_model_* reward_adapters "
        "reward_template delta advantage_reweight* chord_* cosine_max_len* cosine_min_len* fipo_* rlsd_* rollout_* "
        "sdar_* async_generate completion_length_limit_scope dynamic_sample=false enable_flattened_weight_sync gym_env "
        "use_gym_env generation_batch_size kl_in_reward=false log_entropy log_rollout_offpolicy_metrics "
        "max_resample_times max_turns move_model_batches multi_turn_scheduler num_generations_eval offload_model "
        "off_policy_sequence_mask_delta real_tau repetition_max_penalty repetition_n_grams "
        "sleep_level soft_cache_length soft_max_length steps_per_generation tau_neg tau_pos "
        "top_entropy_quantile wandb_log_unique_prompts seq_kd=false "
        "gkd_logits_topk offload_teacher_model"
    ),
    "This flag is for PPO. Use --rlhf_type grpo, or TRL's trainer": (
        "kl_coef num_ppo_epochs cliprange cliprange_value gamma lam vf_coef local_rollout_forward_batch_size "
        "missing_eos_penalty num_mini_batches num_sample_generations response_length whiten_rewards"
    ),
}


def _by_flag() -> dict[str, tuple[tuple[str, ...], str]]:
    table = {}
    for remedy, flags in _REMEDIES.items():
        for flag in flags.split():
            name, _, accepted = flag.partition("=")
            table[name] = tuple(accepted.split(",")) if accepted else (), remedy
    return table


FIXED = _by_flag()  # for each flag: the values that are accepted, and the remedy for any other value
