# Sets PYTHONPATH outright, as many wrappers do, and starts as many ranks as its first argument says.
set -eu
export PYTHONPATH="$(dirname "$0")/.."
torchrun --standalone --nproc_per_node "$1" -m started
