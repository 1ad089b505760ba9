# @package _global_
# The fast layers of unfold.recover.
defaults:
  - override /problem: mixture
  - override /model: vamp_sbl
command: train
model:
  tied: true
  hidden: 64
layers: 24
training:
  batch_size: 64
  steps: 0
  joint_steps: 5000
  patience: 5000
  lr: 0.008
  earlier_weight: 0.08
  validate_every: 1000
  validation_size: 9600
