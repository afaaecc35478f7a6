"""The keys under `checkpoint`."""

from orchestrator.config.options.option import BUILT_IN, ByCheck, Option

OPTIONS = [
    Option("checkpoint.at", ByCheck("checkpoint"), level="exact", recipes=BUILT_IN),
    Option("checkpoint.saved_by", ByCheck("checkpoint"), recipes=BUILT_IN),
    Option("checkpoint.audit", ByCheck("state_dict"), level="exact", recipes=("loop",)),
]
