"""Two run records and the baseline's noise become a verdict. docs/method.md explains how."""
