"""One launch from end to end: plan, run what is missing, judge, report."""
