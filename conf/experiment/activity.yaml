# @package _global_
# Exact layers, which miss fewer users than the fast ones.
defaults:
  - override /problem: activity
  - override /model: exact_sbl
command: train
model:
  tied: false
training:
  joint_steps: 400
