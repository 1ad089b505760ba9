# Every setting and its default is in unfold/settings/config.py; `python evaluate.py --help` prints them.
defaults:
  - unfold_evaluate_schema
  - common
  - _self_
  - problem: bernoulli_gaussian
  - experiment: null
  - override hydra/job_logging: none

hydra:
  job:
    name: evaluate
  sweep:
    dir: reports/${now:%Y%m%d-%H%M%S-%f}-sweep
