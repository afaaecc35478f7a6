"""Obtains the runs of a plan and judges its pairs. It prints nothing."""
