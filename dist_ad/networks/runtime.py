"""Where and how networks run: device, precision, memory layout and compilation."""

import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dist_ad.config.execution import Runtime
from dist_ad.distributed import world
from dist_ad.errors import UserError


def lowered(x: Tensor) -> Tensor:
    """In autocast's type. Autocast would convert it once for each layer that reads it."""
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class Fusable(nn.Module):
    """A layer that has a second form, for `runtime.kernels=fused`."""

    fused = False


class Block(nn.Module):
    """The unit of compilation and of activation checkpointing. Equal blocks share one compiled graph."""

    recompute = False

    def __call__(self, *args: Any) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(super().__call__, *args, use_reentrant=False)
        return super().__call__(*args)


@cache
def _compiled[F: Callable[..., Any]](function: F) -> F:
    return torch.compile(function, dynamic=True)  # type: ignore[return-value]


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and faulting it in again takes a fifth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


@dataclass(frozen=True)
class Device:
    place: torch.device
    bf16: bool = False
    compile: bool = False
    activation_checkpointing: bool = False
    fused: bool = False
    graphs: bool = False

    @classmethod
    def choose(cls, runtime: Runtime) -> Self:
        place = world.current().device(runtime.device)
        if place.type == "cpu":
            _reuse_freed_memory()
        bf16 = _has_native_bf16(place) if runtime.precision == "auto" else runtime.precision == "bf16"
        compile = place.type == "cuda" if runtime.compile == "auto" else runtime.compile
        fused, interpreted = runtime.kernels == "fused", os.environ.get("TRITON_INTERPRET") == "1" and not bf16
        if place.type == "cpu" and (runtime.cuda_graphs or (fused and not interpreted)):
            raise UserError("runtime.kernels=fused and runtime.cuda_graphs need a GPU, and this process has none.")
        return cls(place, bf16, compile, runtime.activation_checkpointing, fused, runtime.cuda_graphs)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.place.type == "cuda" else "CPU"
        options = {"compiled": self.compile, "fused kernels": self.fused, "CUDA graphs": self.graphs}
        return ", ".join([name, "bf16" if self.bf16 else "fp32", *filter(options.get, options)])

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.place.type, torch.bfloat16, enabled=self.bf16)

    def prepare[M: nn.Module](self, network: M, training: bool = False) -> M:
        network.to(self.place)
        if self.compile:
            # One block class meets several widths, shapes and modes, and each takes a graph.
            torch._dynamo.config.recompile_limit = 64
        for module in network.modules():
            if isinstance(module, Fusable):
                module.fused = self.fused
            if isinstance(module, Block):
                module.recompute = self.activation_checkpointing
                if self.compile:
                    # Recomputing would replay a graph whose earlier results are still wanted.
                    in_graphs = self.graphs and training and not module.recompute
                    module.compile(dynamic=False, mode="reduce-overhead" if in_graphs else None)
        return network

    def fast[F: Callable[..., Any]](self, function: F) -> F:
        return _compiled(function) if self.compile else function

    def synchronise(self) -> None:
        if self.place.type == "cuda":
            torch.cuda.synchronize(self.place)


PLAIN = Device(torch.device("cpu"))
