name: trainer
