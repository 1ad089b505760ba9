# @package _global_
model:
  name: alista
  tied: false
  trusted_step: 0.012  # the share of entries that skip the shrinkage grows by this much per layer
  trusted_max: 0.13
training:
  steps: 150
  joint_steps: 1000
  earlier_weight: 0
