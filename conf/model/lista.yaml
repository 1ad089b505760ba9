# @package _global_
# Tied LISTA.
model:
  name: lista
  tied: false
  tied_matrices: true
  ridge: 0.1
training:
  steps: 150
  joint_steps: 1000
  earlier_weight: 0
