# @package _global_
# python train.py experiment=activity: exact layers, which miss fewer users than the fast ones.
defaults:
  - override /problem: activity
  - override /model: exact_sbl
model:
  tied: false
training:
  joint_steps: 400
