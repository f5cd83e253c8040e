"""FAVOR+ (Choromanski et al., 2021): softmax attention estimated in linear time from positive random features.

Queries, keys and values are (batch, heads, length, size); a projection is (features, size). The past is held in a
summary of shape (batch, heads, features, size + 1): the sum of key features times values, with the sum of the key
features alone in the last column. No statistic is taken across tokens, so a later token cannot reach an earlier one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
#: Keeps the denominator from zero. A key feature's expected value is 1.
KEY_FLOOR = 1e-6


def draw_projection(features: int, size: int, seed: int) -> Tensor:
    """Gaussian rows, orthogonal within each block of `size`."""
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randn(-(-features // size), size, size, generator=generator, dtype=torch.float64)
    q, r = torch.linalg.qr(blocks)
    # Without the sign, QR's directions are not uniform and the estimate is biased.
    directions = (q * r.diagonal(dim1=-2, dim2=-1).sign()[:, None]).mT.reshape(-1, size)[:features]
    lengths = torch.randn(features, size, generator=generator, dtype=torch.float64).norm(dim=1, keepdim=True)
    return (directions * lengths).float()


def _scaled(projection: Tensor, like: Tensor) -> Tensor:
    return (projection * projection.shape[-1] ** -0.25).to(like.dtype)


def query_features(q: Tensor, projection: Tensor) -> Tensor:
    # Any factor shared by a query's features cancels in the ratio, so softmax serves as a stable exp.
    return F.linear(q, _scaled(projection, q)).softmax(-1).to(q.dtype)


def key_features(k: Tensor, projection: Tensor) -> Tensor:
    # The exponent is at most |row|^2 / 2 whatever the key, which bf16 and fp32 hold without a stabiliser.
    half_square = (k * k).sum(-1, keepdim=True) * (0.5 * k.shape[-1] ** -0.5)
    return ((F.linear(k, _scaled(projection, k)) - half_square).exp() + KEY_FLOOR).to(k.dtype)


def _with_ones(v: Tensor) -> Tensor:
    return F.pad(v, (0, 1), value=1.0)


def _ratio(weighted: Tensor) -> Tensor:
    values, total = weighted.split([weighted.shape[-1] - 1, 1], dim=-1)
    return values / total


def _sum_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def quadratic(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, *, causal: bool) -> Tensor:
    """The plain reference, with the whole attention matrix."""
    weights = query_features(q, projection) @ key_features(k, projection).mT
    weights = weights.tril() if causal else weights
    return weights / weights.sum(-1, keepdim=True) @ v


def summarise(k: Tensor, v: Tensor, projection: Tensor) -> Tensor:
    return key_features(k, projection).mT @ _with_ones(v)


def read(q: Tensor, summary: Tensor, projection: Tensor) -> Tensor:
    """Attend to everything in `summary`."""
    return _ratio(query_features(q, projection) @ summary.to(q.dtype))


def causal(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, chunk: int = CHUNK) -> Tensor:
    """Quadratic within each chunk, and through the summary of all earlier chunks."""
    length = q.shape[-2]
    q, k, v = (F.pad(x, (0, 0, 0, -length % chunk)).unflatten(-2, (-1, chunk)) for x in (q, k, v))
    queries, keys, values = query_features(q, projection), key_features(k, projection), _with_ones(v)
    summaries = keys.mT @ values
    earlier = F.pad(summaries[..., :-1, :, :], (0, 0, 0, 0, 1, 0)).cumsum(-3, dtype=_sum_type(v))
    weighted = (queries @ keys.mT).tril() @ values + queries @ earlier.to(v.dtype)
    return _ratio(weighted).flatten(-3, -2)[..., :length, :]


def empty_summary(v: Tensor, projection: Tensor) -> Tensor:
    return v.new_zeros((*v.shape[:2], len(projection), v.shape[-1] + 1), dtype=_sum_type(v))


def extend(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, summary: Tensor) -> Tensor:
    """The recurrent form: attend to `summary` and a short run of new tokens, then add the run to `summary` in place.

    `q` may hold only the last queries of the run.
    """
    queries, keys, values = query_features(q, projection), key_features(k, projection), _with_ones(v)
    weighted = (queries @ keys.mT).tril(k.shape[-2] - q.shape[-2]) @ values + queries @ summary.to(v.dtype)
    summary += keys.mT @ values
    return _ratio(weighted)
