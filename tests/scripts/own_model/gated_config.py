from transformers import PreTrainedConfig


class GatedConfig(PreTrainedConfig):
    model_type = "gated"

    vocab_size: int = 288
    hidden_size: int = 32
    num_hidden_layers: int = 2
    mixes_rows: bool = False
