# Every setting and its default is in unfold/settings/config.py; `python evaluate.py --help` prints them.
defaults:
  - unfold_evaluate_defaults
  - common
  - _self_
  - problem: bernoulli_gaussian
  - model: null  # lets a training's experiment be composed, and then refused by its command
  - experiment: null
  - override hydra/job_logging: none

hydra:
  job:
    name: evaluate
  sweep:
    dir: reports/${now:%Y%m%d-%H%M%S-%f}-sweep
