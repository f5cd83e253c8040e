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


class _StableExp(torch.autograd.Function):
    """Softmax, with the gradient of exp: a factor shared by a query's features cancels in attention's ratio."""

    @staticmethod
    def forward(ctx: Any, exponents: Tensor) -> Tensor:
        features = exponents.softmax(-1, dtype=exponents.dtype)
        ctx.save_for_backward(features)
        return features

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient * ctx.saved_tensors[0]


def query_features(q: Tensor, projection: Tensor) -> Tensor:
    return _StableExp.apply(F.linear(q.contiguous(), scaled(projection, q)))


def key_offsets(k: Tensor) -> Tensor:
    """With these an exponent is at most |row|^2 / 2 whatever the key, which bf16 and fp32 hold without a stabiliser."""
    return (k * k).sum(-1, keepdim=True) * (-0.5 * k.shape[-1] ** -0.5)


def key_features(k: Tensor, projection: Tensor) -> Tensor:
    # The offsets ride in the product as one more column, which spares two passes over the features.
    # It is flat, because changing a view in place would make autograd copy it.
    rows = torch.cat([k, key_offsets(k).to(k.dtype)], -1).flatten(0, -2)
    return F.linear(rows, _with_ones(scaled(projection, k))).exp_().unflatten(0, k.shape[:-1])


def _with_ones(v: Tensor) -> Tensor:
    return F.pad(v, (0, 1), value=1.0)


def _ratio(weighted: Tensor) -> Tensor:
    values, total = weighted.split([weighted.shape[-1] - 1, 1], dim=-1)
    return values * (total + EPSILON).reciprocal().to(values.dtype)


def quadratic(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, *, causal: bool) -> Tensor:
    """The plain reference, with the whole attention matrix. It shares no code with the fast forms."""
    q, k = (x * x.shape[-1] ** -0.25 for x in (q, k))
    queries, keys = ((x @ projection.T - x.square().sum(-1, keepdim=True) / 2).exp() for x in (q, k))
    weights = queries @ keys.mT
    weights = weights.tril() if causal else weights
    return weights / weights.sum(-1, keepdim=True) @ v


def summarise(k: Tensor, v: Tensor, projection: Tensor) -> Tensor:
    return _with_ones(v).mT @ key_features(k, projection)


def read(q: Tensor, summary: Tensor, projection: Tensor) -> Tensor:
    """Attend to everything in `summary`."""
    return _ratio(query_features(q, projection) @ summary.to(q.dtype).mT)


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


class _ChunkedProduct(torch.autograd.Function):
    """tril(queries @ keys.T) @ values, on (sequences x chunks, chunk, width).

    The gradient is written out because autograd's would transpose, copy and add the wide features several times.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, layout: tuple[int, int]) -> Tensor:
        scores = (queries @ keys.mT).tril_()
        earlier = sum_of_others(values.mT @ keys, layout, later=False)
        ctx.save_for_backward(queries, keys, values, scores, earlier)
        ctx.layout = layout
        # Not in place: PyTorch 2.11 compiles a function that returns such a result to zero gradients.
        return torch.baddbmm(scores @ values, queries, earlier.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        queries, keys, values, scores, earlier = ctx.saved_tensors
        of_scores = (gradient @ values.mT).tril_()
        of_summaries = sum_of_others(gradient.mT @ queries, ctx.layout, later=True)
        return (
            (of_scores @ keys).baddbmm_(gradient, earlier),
            (of_scores.mT @ queries).baddbmm_(values, of_summaries),
            (scores.mT @ gradient).baddbmm_(keys, of_summaries.mT),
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
    parts = query_features(q, projection), key_features(k, projection), _with_ones(v)
    weighted = _ChunkedProduct.apply(*(x.reshape(-1, chunk, x.shape[-1]) for x in parts), layout)
    return _ratio(weighted).view(v.shape)[..., :length, :]


def empty_summary(batch: int, heads: int, projection: Tensor) -> Tensor:
    return projection.new_zeros(batch, heads, projection.shape[1] + 1, len(projection))


def extend(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, summary: Tensor, real: Tensor | None = None) -> Tensor:
    """The recurrent form: attend to `summary` and a short run of new tokens, then add the run to `summary` in place.

    `q` may hold only the last queries of the run. `real` is (length, 1), and false for tokens that only fill it up.
    """
    queries, keys, values = query_features(q, projection), key_features(k, projection), _with_ones(v)
    values = values if real is None else values * real
    weighted = (queries @ keys.mT).tril(k.shape[-2] - q.shape[-2]) @ values + queries @ summary.to(v.dtype).mT
    summary += values.mT @ keys
    return _ratio(weighted)
