"""The processes that train one network together. Lightning's Fabric starts or finds them, and connects them."""

import atexit
import logging
import os
import sys
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from unfold.errors import require
from unfold.machine.devices import pick_device


class Ranks:
    """This process among `count`. Torchrun's processes are always ranks; srun's tasks only if `devices` counts them.

    So a job of an array, or one task of several that each have their own settings, trains alone.
    """

    def __init__(self, device: str, devices: int) -> None:
        if torch.distributed.is_torchelastic_launched():
            launcher, self.count, per_node = "TorchElastic", _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE")
        elif devices > 1 and (tasks := _number("SLURM_STEP_NUM_TASKS")) > 1:  # only srun sets it, not sbatch
            launcher, self.count, per_node = "SLURM", tasks, _number("SLURM_NTASKS_PER_NODE")
            require(per_node, "to train together, srun's tasks need --ntasks-per-node")
        else:
            launcher, self.count, per_node = "Lightning", devices, devices
            script = hasattr(sys.modules["__main__"], "__file__") and not (hasattr(sys, "ps1") or sys.flags.interactive)
            require(script or devices == 1, "several devices need a script, which each rank runs again, not a notebook")
        require(devices in (1, self.count), f"training.devices is {devices}, but {self.count} ranks were started")
        self.device, self.rank, self.fabric = pick_device(device), 0, None
        if self.count > 1:
            first = self.device.index if ":" in str(device) else 0  # GPUs are taken in order, from the named one on
            cards = [pick_device(f"cuda:{first + k}").index for k in range(per_node) if self.device.type == "cuda"]
            self.fabric = _fabric(launcher, self.device.type, cards or per_node, self.count // per_node)
            self.device, self.rank = self.fabric.device, self.fabric.global_rank

    def join(self, work: object) -> None:
        """Start the others, unless a launcher has, and wait for them. All must be about to do the same `work`."""
        if self.fabric:
            with ExitStack() as levels:  # Lightning's notes would come twice under Hydra, and in quiet runs
                for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
                    levels.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.WARNING)
                self.fabric.launch()
            atexit.register(_disconnect)
        require(not self.any(self.from_first(work) != work), "the ranks differ in their settings or their stopped run")

    def kill_others(self) -> None:
        """Those that this process started, which would wait for it."""
        for process in self.fabric.strategy.launcher.procs if self.fabric else ():
            process.kill()

    def mean(self, value: Tensor) -> Any:
        return self.fabric.all_reduce(value) if self.fabric else value

    def any(self, flag: bool) -> bool:
        return bool(self.mean(torch.tensor(float(flag), device=self.device)))

    def from_first(self, value: Any) -> Any:
        return self.fabric.broadcast(value) if self.fabric else value


def _disconnect() -> None:
    """Gloo's threads abort the process if they still hold a tensor when Python ends."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _number(variable: str) -> int:
    return int(os.environ.get(variable, 0))


def _fabric(launcher: str, accelerator: str, devices: list[int] | int, nodes: int) -> Any:
    with warnings.catch_warnings():  # Lightning adds filters as it is imported, which takes seconds
        from lightning.fabric import Fabric
        from lightning.fabric.plugins import environments

    cluster = getattr(environments, f"{launcher}Environment")()
    return Fabric(accelerator=accelerator, strategy="ddp", devices=devices, num_nodes=nodes, plugins=cluster)
