"""What a side's config names: its interpreter, model, data and accelerate config."""
