"""The `shrink` command: takes from a failing pair whatever its failure does not need."""
