# @package _global_
# The lowest SER, from scalars that serve any matrix of the paper's kind.
defaults:
  - override /problem: ternary
  - override /model: vampire
command: train
problem:
  redraw: true
model:
  crossover: abs
layers: 6
training:
  steps: 75
  joint_steps: 750
