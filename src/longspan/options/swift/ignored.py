"""Flags that are accepted with a notice, because they change neither what is trained nor the result."""

# Each reason, and the flags that get it. The note reads "--FLAG has no effect here: REASON."
_REASONS = {
    "the engine decides what to recompute": (
        "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs "
        "recompute_granularity recompute_method recompute_num_layers recompute_modules"
    ),
    "the tiled engine never computes padding": (
        "padding_free padding_side group_by_length length_column_name sortish_sampler pad_to_multiple_of"
    ),
    "the tiled engine computes logits for labelled tokens only": "use_logits_to_keep cross_entropy_loss_fusion",
    "rows are tokenised before training": (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order lazy_tokenize shuffle_buffer_size"
    ),
    "the token cache is keyed by the data's content, so it is always safe and always used": "load_from_cache_file",
    "rows are packed by best fit, in one process": "packing_num_proc packing_strategy",
    "unused columns are named in a note, and --columns can give them a role": "remove_unused_columns label_names",
    "the order of the validation rows does not change their loss": "val_dataset_shuffle",
    "the model type is read from the model's config.json": "model_type ref_model_type",
    "the flag is only for ms-swift's self-cognition data set": "model_author model_name",
    "a model folder is used as it is": "check_model local_repo_path",
    "the model's own chat template is used": "template_backend",
    "that part of the model is frozen": "vit_lr aligner_lr",
    "a trained vision tower is always recomputed, one image at a time": "vit_gradient_checkpointing",
    "longspan trains no grounding, embedding or reranker models": "norm_bbox mrl_dims reranker_use_activation",
    "--torch_dtype sets the dtype of all computation": "bnb_4bit_compute_dtype bf16_full_eval fp16_full_eval",
    "adapters are updated and saved in float32": "lora_dtype",
    "quantised weights are stored as bytes, also when they are sharded": "bnb_4bit_quant_storage",
    "the engine chooses its kernels": (
        "experts_impl liger_kernel_config torch_compile torch_compile_backend torch_compile_mode "
        "enable_npu_model_patch attention_backend moe_grouped_gemm"
    ),
    "PyTorch's own TF32 setting applies": "tf32",
    "the engine plans its memory, and `longspan plan` shows how": (
        "torch_empty_cache_steps auto_find_batch_size use_cache skip_memory_metrics"
    ),
    "the backend is always NCCL on GPUs and gloo on CPUs": "ddp_backend",
    "unused parameters are always allowed": "ddp_find_unused_parameters",
    "gradients are summed once a step, and --shard decides what is sharded": (
        "ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph zero_hpz_partition_size ds3_gather_for_generation"
    ),
    "a step's loss is always the mean over all its labelled tokens": "average_tokens_across_devices",
    "a rank reads its number from the environment": "local_rank",
    "the command, such as `sft` or `eval`, decides what is done": "do_train do_eval do_predict",
    "validation keeps no logits": (
        "prediction_loss_only eval_accumulation_steps eval_do_concat_batches eval_use_gather_object "
        "include_for_metrics batch_eval_metrics"
    ),
    "one rank logs the first and last step, and one in every --logging_steps": (
        "logging_first_step logging_strategy log_on_each_node logging_nan_inf_filter log_level log_level_replica "
        "disable_tqdm include_num_input_tokens_seen include_tokens_per_second debug"
    ),
    "TensorBoard's files are in the run's folder, under runs/": "logging_dir",
    "the logged accuracy is always per token": "acc_strategy",
    "weights are saved as safetensors, in files of a size that longspan chooses": (
        "safe_serialization save_safetensors max_shard_size use_flash_ckpt"
    ),
    "a signal to stop always saves a checkpoint": "enable_jit_checkpoint",
    "no run overwrites another": "overwrite_output_dir exist_ok",
    "`infer`, `eval` and `export` take the run's folder, and find its best or last checkpoint": (
        "create_checkpoint_symlink"
    ),
    "a checkpoint's settings are always read, and flags override them": "load_args",
    "a resumed run always restores its early-stopping counter": "restore_callback_states_from_checkpoint",
    "a flag that is not understood is always refused": "ignore_args_error",
    "adapters are always in PEFT's format": "to_peft_format",
    "it is for `infer` (`rlhf` has --max_completion_length)": "max_new_tokens repetition_penalty",
    "replies are always streamed as they are generated": "stream",
    "replies are generated and written one at a time": "max_batch_size write_batch_size",
    "the web page has its own language switch": "lang",
}

IGNORED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
