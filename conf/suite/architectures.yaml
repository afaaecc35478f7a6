description: Every causal architecture of transformers under each feature, with the failures grouped by cause
experiments:
  - architectures
