"""Arithmetic that does not depend on what the calling program has set in torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_PRODUCTS = _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv  # each may round to TF32 or bfloat16


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """No autocast, full single precision in products, and new tensors in float32 on the CPU. Also a decorator.

    Only a setting that differs is touched, and it is put back afterwards.
    """
    if torch.compiler.is_compiling():  # a traced program cannot hold settings of the process
        autocast = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        with torch.autocast(autocast[-1], enabled=False) if autocast else nullcontext():
            yield
        return
    with ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(_PROCESS)
        yield


class Borrowed:
    """Settings that belong to all threads. Each that enters calls `change`, and the last to leave puts all back."""

    def __init__(self, change: Callable[[ExitStack], object]) -> None:
        self.change, self.lock, self.undo = change, threading.Lock(), ExitStack()
        self.users = self.returns = 0

    def __enter__(self) -> None:
        with self.lock:
            self.change(self.undo)
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undo.close()
                self.returns += 1


@contextmanager
def _full_precision() -> Iterator[None]:
    """Torch has a switch for each backend and an older one for all, which it refuses to read while they disagree."""
    before = [product.fp32_precision for product in _PRODUCTS]
    for product in _PRODUCTS:
        product.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for product, precision in zip(_PRODUCTS, before):
            product.fp32_precision = "none"  # follows `torch.backends.fp32_precision`, as it may have done before
            if product.fp32_precision != precision:
                product.fp32_precision = precision


def _single_precision(undo: ExitStack) -> None:
    if (dtype := torch.get_default_dtype()) != torch.float32:
        undo.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
    if any(product.fp32_precision not in ("none", "ieee") for product in _PRODUCTS):
        undo.enter_context(_full_precision())


_PROCESS = Borrowed(_single_precision)


def calls_finished() -> int:
    """Of the user's, each of which runs under `plain_arithmetic`."""
    return _PROCESS.returns


def is_watched() -> bool:
    """Whether a tracer, forward-mode AD, a `torch.func` transform, a dispatch mode or a global hook follows each step.

    None of them would see into a kernel.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.autograd.forward_ad._current_level >= 0:
        return True
    hooked = torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks
    return bool(hooked or torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())


FUSING = ContextVar("fusing", default=True)  # a program that makes one small call is sooner done without Numba


def may_fuse() -> bool:
    return not is_watched() and FUSING.get()
