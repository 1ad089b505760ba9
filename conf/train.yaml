# Every setting and its default is in unfold/settings/config.py; `python train.py --help` prints them.
defaults:
  - unfold_train_defaults
  - common
  - _self_
  - problem: bernoulli_gaussian
  - model: lamp_sbl
  - experiment: null
  - override hydra/job_logging: none

hydra:
  job:
    name: train
  sweep:
    dir: checkpoints/${now:%Y%m%d-%H%M%S-%f}-sweep
