"""The names under which Lightning's Trainer and Fabric are installed. Each has the same modules."""

TRAINER = ("lightning.pytorch", "pytorch_lightning")
FABRIC = ("lightning.fabric", "lightning_fabric")
