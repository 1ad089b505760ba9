# @package _global_
# An M-step that pools each angle's neighbours, as off-grid paths leak into them.
defaults:
  - override /problem: mmwave
  - override /model: vamp_sbl
command: train
model:
  neighbours: 1
layers: 10
training:
  batch_size: 8
  steps: 0
  joint_steps: 400
  lr: 0.08
  earlier_weight: 0.05
  validation_size: 64
