"""An autoregressive model of a 3D grid of tokens in raster order, which can attend to a second, aligned grid."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.config.networks import PerformerNetwork
from dist_ad.files import seed_from
from dist_ad.models.attention import Attention, CausalAttention, CrossAttention, Past
from dist_ad.models.runtime import Block
from dist_ad.ops import favor

#: The width of the CT embedding that the convolution over neighbours reads.
NEIGHBOUR_WIDTH = 32


def _feed_forward(settings: PerformerNetwork) -> nn.Module:
    width, inner = settings.width, settings.width * settings.feed_forward_ratio
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))


class Layer(Block):
    def __init__(self, settings: PerformerNetwork) -> None:
        super().__init__()
        self.attention = CausalAttention(settings)
        self.feed_forward = _feed_forward(settings)
        if settings.use_ct:
            self.cross_attention = CrossAttention(settings)
            self.cross_feed_forward = _feed_forward(settings)

    def memorise(self, context: Tensor | None) -> Tensor | None:
        return None if context is None else self.cross_attention.memorise(context)

    def _after_attention(self, x: Tensor, memory: Tensor | None) -> Tensor:
        x = x + self.feed_forward(x)
        if memory is None:
            return x
        x = x + self.cross_attention(x, memory)
        return x + self.cross_feed_forward(x)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        return self._after_attention(x + self.attention(x), self.memorise(context))

    def extend(self, x: Tensor, past: Past, memory: Tensor | None, outputs: int) -> Tensor:
        return self._after_attention(x[:, -outputs:] + self.attention.extend(x, past, outputs), memory)


@dataclass
class Cache:
    """The state of a batch of sequences that share one CT."""

    #: (1, length, width): the part of each input that is known beforehand.
    conditioning: Tensor
    memories: list[Tensor | None]
    pasts: list[Past]


class Performer(nn.Module):
    """Tokens are (batch, length)."""

    def __init__(self, settings: PerformerNetwork, grid: tuple[int, ...], codes: int, ct_codes: int) -> None:
        super().__init__()
        self.settings, self.grid, self.start_token = settings, grid, codes
        width = settings.width
        self.embedding = nn.Embedding(codes + 1, width)
        self.axes = nn.ModuleList(nn.Embedding(side, width) for side in grid)
        if settings.use_ct:
            self.ct_embedding = nn.Embedding(ct_codes, width)
            self.ct_norm = nn.LayerNorm(width)
            if settings.local_ct:
                self.ct_neighbour_embedding = nn.Embedding(ct_codes, NEIGHBOUR_WIDTH)
                self.ct_neighbours = nn.Conv3d(NEIGHBOUR_WIDTH, width, 3, padding=1)
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, codes))
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=0.2)
        self.redraw_features(seed=0, step=0)

    def redraw_features(self, seed: int, step: int) -> None:
        attentions = [module for module in self.modules() if isinstance(module, Attention)]
        for number, attention in enumerate(attentions):
            features, size = attention.projection.shape
            attention.projection.copy_(favor.draw_projection(features, size, seed_from(seed, step, number)))

    def _condition(self, ct: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What is added to each input token, and the context for cross-attention. They share their positions."""
        device = self.embedding.weight.device
        x, y, z = (axis(torch.arange(side, device=device)) for axis, side in zip(self.axes, self.grid, strict=True))
        positions = (x[:, None, None] + y[:, None] + z).flatten(0, 2)[None]
        if not self.settings.use_ct:
            return positions, None
        assert ct is not None, "this model attends to CT"
        placed = positions + self.ct_embedding(ct)
        if not self.settings.local_ct:
            return positions, self.ct_norm(placed)
        neighbours = self.ct_neighbours(self.ct_neighbour_embedding(ct).unflatten(1, self.grid).movedim(-1, 1))
        return placed + neighbours.movedim(1, -1).flatten(1, 3), self.ct_norm(placed)

    def inputs(self, tokens: Tensor) -> Tensor:
        """Each position is given the token before it."""
        return F.pad(tokens[:, :-1], (1, 0), value=self.start_token)

    def forward(self, tokens: Tensor, ct: Tensor | None = None) -> Tensor:
        """The logits of each token, given those before it and all of the CT."""
        conditioning, context = self._condition(ct)
        x = self.embedding(self.inputs(tokens)) + conditioning
        for layer in self.layers:
            x = layer(x, context)
        return self.head(x).float()

    def start(self, ct: Tensor | None) -> Cache:
        conditioning, context = self._condition(ct)
        memories = [layer.memorise(context) for layer in self.layers]  # type: ignore[operator]
        return Cache(conditioning, memories, [Past(math.prod(self.grid)) for _ in self.layers])

    def extend(self, inputs: Tensor, cache: Cache) -> Tensor:
        """Feed the next run of `inputs`, and give the logits at its last position: (batch, codes)."""
        for run in inputs.split(favor.CHUNK, dim=1):
            start, length = cache.pasts[0].length, run.shape[1]
            x = self.embedding(run) + cache.conditioning[:, start : start + length]
            for layer, past, memory in zip(self.layers, cache.pasts, cache.memories, strict=True):
                # Nothing reads the last layer's output at the other positions.
                x = layer.extend(x, past, memory, 1 if layer is self.layers[-1] else length)  # type: ignore[operator]
        return self.head(x[:, -1]).float()
