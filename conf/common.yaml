# Hydra leaves no files of its own behind: each run's folder holds its resolved settings.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: ${hydra.job.num}
