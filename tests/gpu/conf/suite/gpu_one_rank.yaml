description: What needs one rank only
overrides:
  train.steps: 4
experiments:
  - compile_equivalence  # first, since it takes longest
  - experiment: grad_accum_equivalence
    grid: &precisions
      train.precision: [fp32, bf16, fp16]
  - experiment: activation_checkpointing
    grid: *precisions
  - experiment: fp8_equivalence
    # 16 does not divide these 300 tokens.
    overrides: {parallelism.dp_shard: 1, train.global_batch: 6, train.seq_len: 50}
    grid:
      candidate.parallelism.fp8_scaling: [tensorwise, rowwise]
  - name: resume
    overrides: [data.rows=16, "candidate.checkpoint.at=[3]", checks.level=exact]
    grid:
      recipe: [trainer, loop]
  - name: memory
    experiment: activation_checkpointing
    overrides:
      model: gpu_llama
      train: {global_batch: 4, seq_len: 512}
      checks: {probe: false, require: [loss]}
    grid:
      train.precision: [fp32, bf16]
