# @package _global_
defaults:
  - override /recipe: script

description: Your own training script, with no edits (set recipe.path, and what differs)
