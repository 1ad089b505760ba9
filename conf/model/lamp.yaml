# @package _global_
# Tied LAMP with the problem's own denoiser.
model:
  name: lamp
  tied: false
  tied_matrices: true
  ridge: 0.1
training:
  steps: 150
  joint_steps: 1000
  lr: 0.03
  earlier_weight: 0
