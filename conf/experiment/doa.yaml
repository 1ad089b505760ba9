# @package _global_
# python train.py experiment=doa: exact layers, as neighbouring steering vectors are almost parallel.
defaults:
  - override /problem: doa
  - override /model: exact_sbl
training:
  batch_size: 32
  joint_steps: 400
