"""Runs on a SLURM cluster.

The *driver*, on the submitting machine or in a small job of its own, submits batches and reads their endings.
In each job a *head* starts its runs with `srun` and watches them. On each node of a run, `node` starts
`accelerate launch`. They talk only through files in the output folder, so any of them can be killed and replaced.
"""
