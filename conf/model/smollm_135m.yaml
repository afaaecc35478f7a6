path: HuggingFaceTB/SmolLM-135M
config: {}
