# @package _global_
defaults:
  - override /recipe: loop

description: A pipeline of two ranks, with uneven stages and a tied weight, against one process
model:
  overrides:
    num_hidden_layers: 5
    tie_word_embeddings: true
train:
  grad_accum: 4
candidate:
  parallelism:
    pp: 2
