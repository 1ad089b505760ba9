# @package _global_
model:
  name: seq_vampire
  tied: false
  tied_matrices: false
  learn_A: true
  learn_B: true
  crossover: auto
  count: true
  schedule: ascending
  subset: null
  choice: counter_low
layers: 2
training:
  steps: 100
  joint_steps: 100
  lr: 0.03
  joint_lr_scale: 0.7
  earlier_weight: 0.1
  validation_size: 2000
