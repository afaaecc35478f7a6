description: The main features on tiny models, in under a minute
overrides:
  train.steps: 4
experiments:
  - cp_equivalence
  - fsdp_equivalence
  - hsdp_equivalence
  - tp_equivalence
  - ep_equivalence
  - pp_equivalence
  - experiment: zero_equivalence
    optional: true  # DeepSpeed is an extra
    overrides:
      candidate.parallelism.zero: 2
  - grad_accum_equivalence
  - activation_checkpointing
  - fp8_equivalence
  - name: cp_left_padding
    experiment: cp_equivalence
    overrides:
      data.padding: left
    known_failure:
      reason: accelerate drops the attention mask under cp
      quantity: forward
