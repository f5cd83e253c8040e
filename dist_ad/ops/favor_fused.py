"""`causal`, `summarise` and `read` of `favor`, through the Triton kernels. `favor.quadratic` is their reference."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from dist_ad.ops import favor

#: A side's vectors, offsets, values and weights. See `favor_kernels`.
Side = list[Tensor]
LAUNCH = {"num_warps": 8, "num_stages": 2}


def constants(features: int, size: int, dtype: torch.dtype) -> dict[str, int]:
    """A kernel's tile sizes: what fits an H100's registers and shared memory."""
    padded = max(16, 1 << (size - 1).bit_length())
    chunk = 128 if padded * dtype.itemsize <= 128 else 64 if padded * dtype.itemsize <= 256 else 32
    block = min(chunk // 2, max(16, 1 << (features - 1).bit_length()))
    return {"FEATURES": features, "SIZE": size, "PADDED": padded, "CHUNK": chunk, "BLOCK": block}


def _layout(vectors: Tensor, projection: Tensor) -> tuple[int, int]:
    return favor.chunk_layout(vectors.shape[1], constants(len(projection), vectors.shape[3], vectors.dtype)["CHUNK"])


def _launch(name: str, inputs: list[Tensor], projection: Tensor, outputs: list[Tensor], **more: int) -> None:
    from dist_ad.ops import favor_kernels

    batch, length, heads, size = inputs[0].shape
    sizes, (groups, chunks) = constants(len(projection), size, inputs[0].dtype), _layout(inputs[0], projection)
    getattr(favor_kernels, name)[groups * chunks, batch * heads](
        *(x.contiguous() for x in (*inputs, projection)), *outputs, length, heads, **more, **sizes, **LAUNCH
    )


def _like_side(vectors: Tensor) -> tuple[Tensor, Tensor]:
    return vectors.new_empty(vectors.shape), vectors.new_empty(vectors.shape[:3], dtype=torch.float32)


def _like_states(side: Side, projection: Tensor) -> Tensor:
    (batch, _, heads, size), (groups, chunks) = side[0].shape, _layout(side[0], projection)
    return side[0].new_empty(batch, heads, groups * chunks, size + 1, len(projection))


@custom_op("dist_ad::favor_peaks", mutates_args=())
def _peaks(vectors: Tensor, projection: Tensor) -> Tensor:
    _launch("peaks", [vectors], projection, [out := _like_side(vectors)[1]])
    return out


@custom_op("dist_ad::favor_states", mutates_args=())
def _states(side: list[Tensor], projection: Tensor) -> Tensor:
    _launch("summarise", side, projection, [out := _like_states(side, projection)])
    return out


@custom_op("dist_ad::favor_pass", mutates_args=())
def _pass(name: str, inputs: list[Tensor], projection: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    _launch(name, inputs, projection, list(outputs := _like_side(inputs[0])), DIRECTION=direction)
    return outputs


_peaks.register_fake(lambda vectors, projection: _like_side(vectors)[1])
_states.register_fake(_like_states)
_pass.register_fake(lambda name, inputs, projection, direction: _like_side(inputs[0]))


def _attend(own: Side, other: Side, states: Tensor, projection: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    return _pass("attend", [*own[:2], *other[:3], states], projection, direction)


def _gradients(own: Side, other: Side, states: Tensor, projection: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    return _pass("differentiate", [*own, *other, states], projection, direction)


def _of_keys(keys: Side, queries: Side, states: Tensor, projection: Tensor, direction: int) -> tuple[Tensor, ...]:
    """The values' gradient is attention with the two sides exchanged."""
    of_values = _attend(keys, queries, states, projection, direction)[0]
    return *_gradients(keys, queries, states, projection, direction), of_values


def _other_chunks(side: Side, projection: Tensor, later: bool) -> Tensor:
    return favor.sum_of_others(_states(side, projection).flatten(0, 2), _layout(side[0], projection), later)


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, offsets: Tensor, v: Tensor, projection: Tensor) -> Any:
        queries, keys = [q, -_peaks(q, projection)], [k, offsets, v, torch.ones_like(offsets)]
        earlier = _other_chunks(keys, projection, later=False)
        ctx.save_for_backward(*queries, *keys, earlier, projection)
        return _attend(queries, keys, earlier, projection, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        q, stabilisers, *keys, earlier, projection = ctx.saved_tensors
        queries = [q, stabilisers, *gradients]
        of_keys = _of_keys(keys, queries, _other_chunks(queries, projection, later=True), projection, -1)
        return _gradients(queries, keys, earlier, projection, 1)[0], *of_keys, None


class _Summarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, offsets: Tensor, v: Tensor, projection: Tensor) -> Tensor:
        keys = [k, offsets, v, torch.ones_like(offsets)]
        ctx.save_for_backward(*keys, projection)
        return _states(keys, projection).sum(2).to(k.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        *keys, projection = ctx.saved_tensors
        return *_of_keys(keys, keys, gradient, projection, 0), None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, summary: Tensor, projection: Tensor) -> Any:
        queries = [q, -_peaks(q, projection)]
        ctx.save_for_backward(*queries, summary, projection)
        return _attend(queries, [*queries, q], summary, projection, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        q, stabilisers, summary, projection = ctx.saved_tensors
        queries = [q, stabilisers, *gradients]
        of_summary = _states(queries, projection).sum(2).to(q.dtype)
        return _gradients(queries, queries, summary, projection, 0)[0], of_summary, None


def _keys(k: Tensor, v: Tensor) -> Side:
    k = k.transpose(1, 2)
    return [k, favor.key_offsets(k.float())[..., 0], v.transpose(1, 2)]


def _ratio(weighted: Tensor, totals: Tensor) -> Tensor:
    return (weighted / (totals[..., None] + favor.EPSILON)).to(weighted.dtype).transpose(1, 2)


def causal(q: Tensor, k: Tensor, v: Tensor, projection: Tensor) -> Tensor:
    return _ratio(*_Causal.apply(q.transpose(1, 2), *_keys(k, v), favor.scaled(projection, q)))


def summarise(k: Tensor, v: Tensor, projection: Tensor) -> Tensor:
    return _Summarise.apply(*_keys(k, v), favor.scaled(projection, k))


def read(q: Tensor, summary: Tensor, projection: Tensor) -> Tensor:
    return _ratio(*_Read.apply(q.transpose(1, 2), summary.to(q.dtype), favor.scaled(projection, q)))
