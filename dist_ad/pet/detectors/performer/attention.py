"""The Performer's attention layers, each as FAVOR+ or as exact softmax attention."""

from dataclasses import dataclass, field
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.networks.runtime import Fusable, lowered
from dist_ad.ops import favor, favor_fused
from .settings import PerformerNetwork


@dataclass
class KeysAndValues:
    capacity: int
    length: int = 0
    tensors: list[Tensor] = field(default_factory=list)


#: What a causal layer keeps of the tokens so far: a FAVOR+ summary, or every key and value.
Past = Tensor | KeysAndValues


class Attention(Fusable):
    projection: Tensor

    def __init__(self, settings: PerformerNetwork) -> None:
        super().__init__()
        self.heads, self.exact = settings.heads, settings.attention == "exact"
        inner = settings.heads * settings.head_size
        self.norm = nn.LayerNorm(settings.width)
        self.query, self.key, self.value = (nn.Linear(settings.width, inner, bias=False) for _ in range(3))
        self.output = nn.Linear(inner, settings.width, bias=False)
        self.register_buffer("projection", torch.zeros(settings.features, settings.head_size))

    def _favor(self) -> ModuleType:
        return favor_fused if self.fused else favor

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _merge(self, x: Tensor) -> Tensor:
        return self.output(x.transpose(1, 2).flatten(2))


class CausalAttention(Attention):
    def forward(self, x: Tensor) -> Tensor:
        x = lowered(self.norm(x))
        q, k, v = (self._split(layer(x)) for layer in (self.query, self.key, self.value))
        if self.exact:
            return self._merge(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return self._merge(self._favor().causal(q, k, v, self.projection))

    def start(self, sequences: int, length: int) -> Past:
        return KeysAndValues(length) if self.exact else favor.empty_summary(sequences, self.heads, self.projection)

    def extend(self, x: Tensor, past: Past, last_only: bool, real: Tensor | None) -> Tensor:
        """Add a run of tokens to `past`, and give the result for each of them or for the last."""
        x = lowered(self.norm(x))
        asking = x[:, -1:] if last_only else x
        q, k, v = self._split(self.query(asking)), self._split(self.key(x)), self._split(self.value(x))
        if isinstance(past, Tensor):
            return self._merge(favor.extend(q, k, v, self.projection, past, real))
        outputs, start, past.length = asking.shape[1], past.length, past.length + x.shape[1]
        past.tensors = past.tensors or [v.new_empty(*v.shape[:2], past.capacity, v.shape[3]) for _ in range(2)]
        keys, values = (cache[:, :, : past.length] for cache in past.tensors)
        keys[:, :, start:], values[:, :, start:] = k, v
        visible = torch.ones(outputs, past.length, dtype=torch.bool, device=x.device).tril(past.length - outputs)
        return self._merge(F.scaled_dot_product_attention(q, keys, values, visible))


class CrossAttention(Attention):
    def memorise(self, context: Tensor) -> Tensor:
        """All that queries need of `context`. One memory serves any number of sequences."""
        context = lowered(context)
        k, v = self._split(self.key(context)), self._split(self.value(context))
        return torch.cat([k, v], -1) if self.exact else self._favor().summarise(k, v, self.projection)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        # Sequences that share a memory are one long list of queries.
        q = self._split(self.query(self.norm(x.reshape(len(memory), -1, x.shape[-1]))))
        if self.exact:
            k, v = memory.chunk(2, -1)
            return self._merge(F.scaled_dot_product_attention(q, k, v)).view(x.shape)
        return self._merge(self._favor().read(q, memory, self.projection)).view(x.shape)
