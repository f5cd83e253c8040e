"""Triton kernels for FAVOR+. Each makes the wide features inside its chunk, so they never reach memory.

A side of attention is four tensors: vectors and values (batch, length, heads, size), and an offset and a weight for
each vector (batch, length, heads). Its features are exp(vector . projection + offset). States are the summaries of
`favor`, one for each chunk. DIRECTION is 1 where a token meets the other side's earlier tokens, -1 where it meets the
later ones, and 0 where it meets one state alone.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _tokens(length, heads, CHUNK: tl.constexpr):
    """This program's places in (batch, length, heads), and which of them exist."""
    rows, sequence = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.program_id(1).to(tl.int64)
    return (sequence // heads * length + rows) * heads + sequence % heads, rows < length


@triton.jit
def _tile(rows, exist, SIZE: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    return rows[:, None] * SIZE + columns[None, :], exist[:, None] & (columns < SIZE)[None, :]


@triton.jit
def _dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _directions(projection, chosen, FEATURES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    places, inside = _tile(chosen, chosen < FEATURES, SIZE, PADDED)
    return tl.load(projection + places, inside, 0.0)


@triton.jit
def _exponents(vectors, directions, chosen, FEATURES: tl.constexpr):
    return tl.where((chosen < FEATURES)[None, :], _dot(vectors, tl.trans(directions)), -float("inf"))


@triton.jit
def _state(states, chosen, PER_CHUNK: tl.constexpr, FEATURES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Pointers to the chosen features' sums of values and of weights, each with its mask."""
    number = tl.program_id(1).to(tl.int64)
    if PER_CHUNK:
        number = number * tl.num_programs(0) + tl.program_id(0)
    first, rows, inside = states + number * (SIZE + 1) * FEATURES + chosen, tl.arange(0, PADDED), chosen < FEATURES
    sums = first[None, :] + rows[:, None] * FEATURES
    return sums, (rows < SIZE)[:, None] & inside[None, :], first + SIZE * FEATURES, inside


@triton.jit
def _visible(scores, DIRECTION: tl.constexpr, CHUNK: tl.constexpr):
    rows = tl.arange(0, CHUNK) * DIRECTION
    return tl.where(rows[:, None] >= rows[None, :], scores, 0.0)


@triton.jit
def peaks(
    vectors, projection, out, length, heads,
    FEATURES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each vector's largest exponent."""
    tokens, exist = _tokens(length, heads, CHUNK)
    places, inside = _tile(tokens, exist, SIZE, PADDED)
    x, top = tl.load(vectors + places, inside, 0.0), tl.full([CHUNK], -float("inf"), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        chosen = first + tl.arange(0, BLOCK)
        directions = _directions(projection, chosen, FEATURES, SIZE, PADDED)
        top = tl.maximum(top, tl.max(_exponents(x, directions, chosen, FEATURES), 1))
    tl.store(out + tokens, top, exist)


@triton.jit
def summarise(
    vectors, offsets, values, weights, projection, states, length, heads,
    FEATURES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each chunk's own state."""
    tokens, exist = _tokens(length, heads, CHUNK)
    places, inside = _tile(tokens, exist, SIZE, PADDED)
    x, offset = tl.load(vectors + places, inside, 0.0), tl.load(offsets + tokens, exist, 0.0)
    value, weight = tl.load(values + places, inside, 0.0), tl.load(weights + tokens, exist, 0.0)
    for first in range(0, FEATURES, BLOCK):
        chosen = first + tl.arange(0, BLOCK)
        directions = _directions(projection, chosen, FEATURES, SIZE, PADDED)
        features = tl.exp(_exponents(x, directions, chosen, FEATURES) + offset[:, None]).to(x.dtype)
        sums, in_sums, totals, in_totals = _state(states, chosen, True, FEATURES, SIZE, PADDED)
        tl.store(sums, _dot(tl.trans(value), features), in_sums)
        tl.store(totals, tl.sum(features * weight[:, None], 0), in_totals)


@triton.jit
def attend(
    vectors, offsets, other_vectors, other_offsets, other_values, states, projection, out, out_totals, length, heads,
    DIRECTION: tl.constexpr,
    FEATURES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each vector, the other side's values summed by their scores, and the sum of those scores."""
    tokens, exist = _tokens(length, heads, CHUNK)
    places, inside = _tile(tokens, exist, SIZE, PADDED)
    x, offset = tl.load(vectors + places, inside, 0.0), tl.load(offsets + tokens, exist, 0.0)
    weighted, total = tl.zeros([CHUNK, PADDED], tl.float32), tl.zeros([CHUNK], tl.float32)
    if DIRECTION != 0:
        other, other_offset = tl.load(other_vectors + places, inside, 0.0), tl.load(other_offsets + tokens, exist, 0.0)
        scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    for first in range(0, FEATURES, BLOCK):
        chosen = first + tl.arange(0, BLOCK)
        directions = _directions(projection, chosen, FEATURES, SIZE, PADDED)
        features = tl.exp(_exponents(x, directions, chosen, FEATURES) + offset[:, None]).to(x.dtype)
        sums, in_sums, totals, in_totals = _state(states, chosen, DIRECTION != 0, FEATURES, SIZE, PADDED)
        weighted += _dot(features, tl.trans(tl.load(sums, in_sums, 0.0)))
        total += tl.sum(features * tl.load(totals, in_totals, 0.0).to(tl.float32)[None, :], 1)
        if DIRECTION != 0:
            theirs = tl.exp(_exponents(other, directions, chosen, FEATURES) + other_offset[:, None]).to(x.dtype)
            scores += _dot(features, tl.trans(theirs))
    if DIRECTION != 0:
        scores = _visible(scores, DIRECTION, CHUNK)
        weighted += _dot(scores, tl.load(other_values + places, inside, 0.0))
        total += tl.sum(scores, 1)
    tl.store(out + places, weighted, inside)
    tl.store(out_totals + tokens, total, exist)


@triton.jit
def differentiate(
    vectors, offsets, values, weights, other_vectors, other_offsets, other_values, other_weights, states, projection,
    of_vectors, of_offsets, length, heads,
    DIRECTION: tl.constexpr,
    FEATURES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradients of one side's vectors and offsets. The queries' values and weights are those of the outputs."""
    tokens, exist = _tokens(length, heads, CHUNK)
    places, inside = _tile(tokens, exist, SIZE, PADDED)
    x, offset = tl.load(vectors + places, inside, 0.0), tl.load(offsets + tokens, exist, 0.0)
    value, weight = tl.load(values + places, inside, 0.0), tl.load(weights + tokens, exist, 0.0)
    of_x, of_offset = tl.zeros([CHUNK, PADDED], tl.float32), tl.zeros([CHUNK], tl.float32)
    if DIRECTION != 0:
        other, other_offset = tl.load(other_vectors + places, inside, 0.0), tl.load(other_offsets + tokens, exist, 0.0)
        products = _dot(value, tl.trans(tl.load(other_values + places, inside, 0.0)))
        products += weight[:, None] * tl.load(other_weights + tokens, exist, 0.0)[None, :]
        of_scores = _visible(products, DIRECTION, CHUNK).to(x.dtype)
    for first in range(0, FEATURES, BLOCK):
        chosen = first + tl.arange(0, BLOCK)
        directions = _directions(projection, chosen, FEATURES, SIZE, PADDED)
        sums, in_sums, totals, in_totals = _state(states, chosen, DIRECTION != 0, FEATURES, SIZE, PADDED)
        of_features = _dot(value, tl.load(sums, in_sums, 0.0))
        of_features += weight[:, None] * tl.load(totals, in_totals, 0.0).to(tl.float32)[None, :]
        if DIRECTION != 0:
            theirs = tl.exp(_exponents(other, directions, chosen, FEATURES) + other_offset[:, None]).to(x.dtype)
            of_features += _dot(of_scores, theirs)
        of_exponents = of_features * tl.exp(_exponents(x, directions, chosen, FEATURES) + offset[:, None])
        of_x += _dot(of_exponents, directions)
        of_offset += tl.sum(of_exponents, 1)
    tl.store(of_vectors + places, of_x, inside)
    tl.store(of_offsets + tokens, of_offset, exist)
