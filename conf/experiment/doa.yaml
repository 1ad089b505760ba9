# @package _global_
# Exact layers, as neighbouring steering vectors are almost parallel.
defaults:
  - override /problem: doa
  - override /model: exact_sbl
command: train
model:
  tied: false
  hidden: 16
training:  # rare misplaced sources make half of the error, so the batches are large and the loss is the plain MSE
  batch_size: 64
  joint_steps: 700
  patience: 700
  lr: 0.02
  loss: mse
  earlier_weight: 0.002
  validate_every: 100
  validation_size: 1000
