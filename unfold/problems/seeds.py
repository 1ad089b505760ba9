"""Independent random streams, so that training, validation and test data never overlap."""

import hashlib

import torch

TRAIN, VALIDATION, TEST, MATRIX, MISMATCH, CALIBRATION = "train", "validation", "test", "matrix", "mismatch", "fit"


def seed_of(seed: int, stream: str, round: int = 0, rank: int = 0) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, stream, round, rank)).encode()).digest()[:7])


def generator_of(seed: int, stream: str, round: int = 0, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed_of(seed, stream, round))


def gaussian(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, generator=generator, device=generator.device)
