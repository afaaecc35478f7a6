"""How each framework holds a model's weights and gradients."""
