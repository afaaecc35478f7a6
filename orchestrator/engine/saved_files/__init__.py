"""Reads the files that a script leaves in its `{output_dir}`. Nothing in them is ever run."""
