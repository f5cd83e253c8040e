"""An autoregressive model of a 3D grid of tokens in raster order, which can attend to a second, aligned grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.files import seed_from
from dist_ad.networks.runtime import PLAIN, Block, Device
from dist_ad.ops import favor
from dist_ad.ops.replay import Replay
from .attention import Attention, CausalAttention, CrossAttention, Past
from .settings import PerformerNetwork

#: The width of the CT embedding that the convolution over neighbours reads.
NEIGHBOUR_WIDTH = 32
#: For CUDA graphs, runs of tokens are filled up to a multiple of this.
RUN_STEP = 8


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

    def extend(self, x: Tensor, past: Past, memory: Tensor | None, last_only: bool, real: Tensor | None) -> Tensor:
        attended = self.attention.extend(x, past, last_only, real)
        return self._after_attention((x[:, -1:] if last_only else x) + attended, memory)


@dataclass
class Cache:
    """The state of a batch of sequences that share one CT."""

    #: (1, length, width): the part of each input that is known beforehand.
    conditioning: Tensor
    #: Takes the next run of embedded inputs, and gives the logits at its end.
    advance: Callable[[Tensor], Tensor]
    length: int = 0


def _in_graphs(advance: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    replay = Replay(advance)

    def filled_up(x: Tensor) -> Tensor:
        filling = -x.shape[1] % RUN_STEP
        real = torch.arange(x.shape[1] + filling, device=x.device)[:, None] >= filling
        return replay(F.pad(x, (0, 0, filling, 0)), real)

    return filled_up


class Performer(nn.Module):
    """Tokens are (batch, length)."""

    def __init__(self, settings: PerformerNetwork, grid: tuple[int, ...], codes: int, ct_codes: int = 0) -> None:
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
            drawn = favor.draw_projection(features, size, seed_from(seed, step, number))
            attention.projection.copy_(drawn, non_blocking=True)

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

    def start(self, ct: Tensor | None, sequences: int, device: Device = PLAIN) -> Cache:
        conditioning, context = self._condition(ct)
        layers = cast(list[Layer], list(self.layers))
        states = [(layer.attention.start(sequences, math.prod(self.grid)), layer.memorise(context)) for layer in layers]
        # Exact attention's past grows with every token, so no two of its steps are alike.
        is_uniform = self.settings.attention == "favor"
        extend = device.fast(Layer.extend) if is_uniform else Layer.extend

        def advance(x: Tensor, real: Tensor | None = None) -> Tensor:
            for layer, (past, memory) in zip(layers, states, strict=True):
                # Nothing reads the last layer's output at the other positions.
                x = extend(layer, x, past, memory, layer is layers[-1], real)
            return self.head(x[:, -1]).float()

        return Cache(conditioning, _in_graphs(advance) if device.graphs and is_uniform else advance)

    def extend(self, inputs: Tensor, cache: Cache) -> Tensor:
        """Feed the next run of `inputs`, and give the logits at its last position: (batch, codes)."""
        for run in inputs.split(favor.CHUNK, dim=1):
            start, cache.length = cache.length, cache.length + run.shape[1]
            logits = cache.advance(self.embedding(run) + cache.conditioning[:, start : cache.length])
        return logits
