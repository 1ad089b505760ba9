# @package _global_
model:
  name: vampire
  tied: false
  tied_matrices: false
  learn_A: true
  learn_B: true
  crossover: auto  # vampire for a discrete prior and otherwise bounded; or expectation propagation's keep or abs
  count: true  # use the number of non-zeros, where the problem fixes it
layers: 4
training:
  steps: 150
  joint_steps: 500
  lr: 0.03
  joint_lr_scale: 0.7
  earlier_weight: 0.1
  validate_every: 75
  validation_size: 2000
