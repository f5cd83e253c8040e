"""CUDA graphs for a function that is called thousands of times on a few shapes."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Records `function` once for each shape of its inputs, and then launches all its kernels at once.

    Inputs of zeros must leave the function's state as it is. A result holds until the next call.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._records: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def _record(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # Compiling, tuning and a library's first allocations cannot be recorded.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, inputs, self._function(*inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not inputs[0].is_cuda:
            return self._function(*inputs)
        if (shapes := tuple(x.shape for x in inputs)) not in self._records:
            self._records[shapes] = self._record([torch.zeros_like(x) for x in inputs])
        graph, slots, result = self._records[shapes]
        for slot, given in zip(slots, inputs, strict=True):
            slot.copy_(given)
        graph.replay()
        return result
