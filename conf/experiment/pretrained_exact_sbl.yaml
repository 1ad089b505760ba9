# @package _global_
# Exact layers for any matrix.
defaults:
  - override /problem: mixture
  - override /model: exact_sbl
command: train
problem:
  matrix: coherent
  m: 64
  "n": 160
model:
  hidden: 32
layers: 24
training:
  batch_size: 24
  joint_steps: 2400
  patience: 2400
  lr: 0.01
  earlier_weight: 0.02
  validate_every: 300
  validation_size: 3200
