"""FAVOR+ (Choromanski et al., 2021): softmax attention estimated in linear time from positive random features.

Queries, keys and values are (batch, heads, length, size); a projection is (features, size). The past is held in a
summary of shape (batch, heads, size + 1, features): the sum of values times key features, with the sum of the key
features alone in the last row. No statistic is taken across tokens, so a later token cannot reach an earlier one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
#: Sums over chunks are taken in groups of at most this many.
GROUP = 32
#: Keeps the denominator from zero. It is about 1 for each key of usual size.
EPSILON = 1e-12


def draw_projection(features: int, size: int, seed: int) -> Tensor:
    """Gaussian rows, orthogonal within each block of `size`."""
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randn(-(-features // size), size, size, generator=generator, dtype=torch.float64)
    q, r = torch.linalg.qr(blocks)
    # Without the sign, QR's directions are not uniform and the estimate is biased.
    directions = (q * r.diagonal(dim1=-2, dim2=-1).sign()[:, None]).mT.reshape(-1, size)[:features]
    lengths = torch.randn(features, size, generator=generator, dtype=torch.float64).norm(dim=1, keepdim=True)
    return (directions * lengths).float()


def scaled(projection: Tensor, like: Tensor) -> Tensor:
    return (projection * projection.shape[-1] ** -0.25).to(like.dtype)


def query_features(q: Tensor, directions: Tensor) -> Tensor:
    """A factor shared by a query's features cancels in attention's ratio, so softmax serves as a stable exp."""
    return F.linear(q.contiguous(), directions).softmax(-1, dtype=q.dtype)


def key_offsets(k: Tensor) -> Tensor:
    """With these an exponent is at most |row|^2 / 2 whatever the key, which bf16 and fp32 hold without a stabiliser."""
    return ((k * k).sum(-1, keepdim=True) * (-0.5 * k.shape[-1] ** -0.5)).to(k.dtype)


def key_features(k: Tensor, directions: Tensor) -> Tensor:
    return F.linear(k.contiguous(), directions).add_(key_offsets(k)).exp_()


def _of_keys(of_features: Tensor, features: Tensor, k: Tensor, directions: Tensor) -> Tensor:
    of_rows = of_features.mul_(features) @ _with_ones(directions)
    return torch.addcmul(of_rows[..., :-1], of_rows[..., -1:], k, value=-(k.shape[-1] ** -0.5))


def _with_ones(v: Tensor) -> Tensor:
    return torch.cat([v, v.new_ones(*v.shape[:-1], 1)], -1)


def _ratio(weighted: Tensor) -> tuple[Tensor, Tensor]:
    """Attention's result, and one over its denominator."""
    scale = (weighted[..., -1:] + EPSILON).reciprocal().to(weighted.dtype)
    return weighted[..., :-1] * scale, scale


def _of_weighted(gradient: Tensor, result: Tensor, scale: Tensor) -> Tensor:
    of_values = gradient * scale
    return torch.cat([of_values, -(of_values * result).sum(-1, keepdim=True, dtype=result.dtype)], -1)


def quadratic(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, *, causal: bool) -> Tensor:
    """The plain reference, with the whole attention matrix. It shares no code with the fast forms."""
    q, k = (x * x.shape[-1] ** -0.25 for x in (q, k))
    queries, keys = ((x @ projection.T - x.square().sum(-1, keepdim=True) / 2).exp() for x in (q, k))
    weights = queries @ keys.mT
    weights = weights.tril() if causal else weights
    return weights / weights.sum(-1, keepdim=True) @ v


# The gradients below are written out, because autograd's would copy and add the wide features several times.


class _Summarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, directions: Tensor) -> Tensor:
        keys, values = key_features(k, directions), _with_ones(v)
        ctx.save_for_backward(k, keys, values, directions)
        return values.mT @ keys

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        k, keys, values, directions = ctx.saved_tensors
        return _of_keys(values @ gradient, keys, k, directions), keys @ gradient[..., :-1, :].mT, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, summary: Tensor, directions: Tensor) -> Tensor:
        queries = query_features(q, directions)
        result, scale = _ratio(queries @ summary.mT)
        ctx.save_for_backward(queries, summary, directions, result, scale)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        queries, summary, directions, *ratio = ctx.saved_tensors
        gradient = _of_weighted(gradient, *ratio)
        return (gradient @ summary).mul_(queries) @ directions, gradient.mT @ queries, None


def summarise(k: Tensor, v: Tensor, projection: Tensor) -> Tensor:
    return _Summarise.apply(k, v, scaled(projection, k))


def read(q: Tensor, summary: Tensor, projection: Tensor) -> Tensor:
    """Attend to everything in `summary`."""
    return _Read.apply(q, summary.to(q.dtype), scaled(projection, q))


def sum_of_others(summaries: Tensor, layout: tuple[int, int], later: bool) -> Tensor:
    """For each chunk, the sum over the earlier (or the later) chunks of its sequence. `layout` is (groups, chunks).

    A product with a triangle of ones is several times faster than cumsum, and adds in fp32 whatever the type.
    """

    def triangle(side: int) -> Tensor:
        ones = summaries.new_ones(side, side)
        return ones.triu(1) if later else ones.tril(-1)

    grouped = summaries.view(-1, *layout, summaries[0].numel())
    sums = triangle(layout[1]).expand(*grouped.shape[:2], -1, -1) @ grouped
    if layout[0] > 1:
        totals = grouped.sum(2).to(sums.dtype)
        sums += (triangle(layout[0]).expand(len(grouped), -1, -1) @ totals)[:, :, None]
    return sums.view(summaries.shape)


class _Causal(torch.autograd.Function):
    """On (sequences x chunks, chunk, size)."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, directions: Tensor, layout: tuple[int, int]) -> Tensor:
        queries, keys, values = query_features(q, directions), key_features(k, directions), _with_ones(v)
        scores = (queries @ keys.mT).tril_()
        earlier = sum_of_others(values.mT @ keys, layout, later=False)
        result, scale = _ratio((scores @ values).baddbmm_(queries, earlier.mT))
        ctx.save_for_backward(k, queries, keys, values, scores, earlier, directions, result, scale)
        ctx.layout = layout
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:  # type: ignore[override]
        k, queries, keys, values, scores, earlier, directions, *ratio = ctx.saved_tensors
        gradient = _of_weighted(gradient, *ratio)
        of_scores = (gradient @ values.mT).tril_()
        of_summaries = sum_of_others(gradient.mT @ queries, ctx.layout, later=True)
        return (
            (of_scores @ keys).baddbmm_(gradient, earlier).mul_(queries) @ directions,
            _of_keys((of_scores.mT @ queries).baddbmm_(values, of_summaries), keys, k, directions),
            (scores.mT @ gradient).baddbmm_(keys, of_summaries.mT)[..., :-1],
            None,
            None,
        )


def chunk_layout(length: int, chunk: int) -> tuple[int, int]:
    """The number of groups, and of chunks in each."""
    groups = -(-length // (chunk * GROUP))
    return groups, -(-length // (chunk * groups))


def causal(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, chunk: int = CHUNK) -> Tensor:
    """Quadratic within each chunk, and through the summary of all earlier chunks."""
    length = q.shape[-2]
    layout = chunk_layout(length, chunk)
    if padding := layout[0] * layout[1] * chunk - length:
        q, k, v = (F.pad(x, (0, 0, 0, padding)) for x in (q, k, v))
    result = _Causal.apply(*(x.reshape(-1, chunk, x.shape[-1]) for x in (q, k, v)), scaled(projection, q), layout)
    return result.view(v.shape)[..., :length, :] if padding else result.view(v.shape)


def empty_summary(batch: int, heads: int, projection: Tensor) -> Tensor:
    return projection.new_zeros(batch, heads, projection.shape[1] + 1, len(projection))


def extend(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, summary: Tensor, real: Tensor | None = None) -> Tensor:
    """The recurrent form: attend to `summary` and a short run of new tokens, then add the run to `summary` in place.

    `q` may hold only the last queries of the run. `real` is (length, 1), and false for tokens that only fill it up.
    """
    directions = scaled(projection, q)
    queries, keys, values = query_features(q, directions), key_features(k, directions), _with_ones(v)
    values = values if real is None else values * real
    weighted = (queries @ keys.mT).tril(k.shape[-2] - q.shape[-2]) @ values + queries @ summary.to(v.dtype).mT
    summary += values.mT @ keys
    return _ratio(weighted)[0]
