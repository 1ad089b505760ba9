"""What algorithms share: linear stages, M-steps, crossovers and schedules."""
