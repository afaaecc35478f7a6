"""What `make test-gpu` runs. docs/gpus.md describes it."""
