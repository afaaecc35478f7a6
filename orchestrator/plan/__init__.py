"""Config to pairs of run specs, and the files that launch them."""
