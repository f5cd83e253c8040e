"""The same work through MONAI and performer-pytorch, with the same network shapes."""

import contextlib
import io
import math
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.bench.workloads import Work, random_tokens, scoring_work
from dist_ad.config.networks import VqganNetwork
from dist_ad.config.pet import PetJob
from dist_ad.models.runtime import Device


def monai_vqvae(settings: VqganNetwork) -> Any:
    """With the paper's 1x1x1 second convolution in each residual block, and its one dropout."""
    from monai.networks.nets import VQVAE
    from monai.networks.nets.vqvae import VQVAEResidualUnit

    stages, codebook = len(settings.widths), settings.codebook
    network = VQVAE(
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        channels=settings.widths,
        num_res_layers=settings.residual_blocks,
        num_res_channels=settings.widths,
        downsample_parameters=((2, 4, 1, 1),) * stages,
        upsample_parameters=((2, 4, 1, 1, 0),) * stages,
        num_embeddings=codebook.codes,
        embedding_dim=codebook.dimension,
    ).eval()
    for unit in [module for module in network.modules() if isinstance(module, VQVAEResidualUnit)]:
        unit.conv2 = nn.Conv3d(unit.in_channels, unit.in_channels, 1)  # type: ignore[assignment]
    network.decoder.blocks.insert(len(network.decoder.blocks) - 1, nn.Dropout3d(settings.dropout))
    return network


def score(job: PetJob, device: Device, channels_last: bool) -> Work:
    network = monai_vqvae(job.pet_vqgan.network).to(device.place)
    if channels_last:
        network.to(memory_format=torch.channels_last_3d)
    if device.compile:
        network.decoder.compile()

    def decode(tokens: Tensor) -> Tensor:
        shape = len(tokens), job.sampling.decodes, math.prod(job.field_of_view.shape)
        samples = torch.empty(shape, dtype=torch.float16, device=device.place)
        for sample, sequence in zip(samples, tokens, strict=True):
            sample.copy_(network.decode_samples(sequence.expand(len(sample), -1, -1, -1)).flatten(1))
        return samples

    return scoring_work(job, device, decode)


def _use_native_kernel(network: nn.Module, source: Path, place: torch.device) -> None:
    """performer-pytorch's fast path lives in pytorch-fast-transformers, whose own build fails with today's PyTorch."""
    from performer_pytorch.performer_pytorch import FastAttention, causal_linear_attention
    from torch.utils.cpp_extension import load

    sys.path.append(str(source))
    for file in ["causal_product_cpu.cpp", *["causal_product_cuda.cu"] * (place.type == "cuda")]:
        path = source / "fast_transformers" / "causal_product" / file
        built = load(path.stem, [str(path)], extra_cflags=["-O3", "-fopenmp", "-ffast-math", "-march=native"])
        sys.modules[f"fast_transformers.causal_product.{path.stem}"] = built  # type: ignore[assignment]

    @torch.compiler.disable
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with torch.autocast(place.type, enabled=False):
            return causal_linear_attention(*(x.float().contiguous() for x in (q, k, v)))

    for module in network.modules():
        if isinstance(module, FastAttention) and module.causal:
            module.causal_linear_fn = attend


def performer_step(job: PetJob, device: Device, tf32: bool, kernel_source: Path | None) -> Work:
    from performer_pytorch import PerformerLM

    settings, codes = job.performer.network, job.pet_vqgan.network.codebook.codes
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    with contextlib.redirect_stdout(io.StringIO()):
        network = PerformerLM(
            num_tokens=codes,
            max_seq_len=math.prod(job.detector.token_grid),
            dim=settings.width,
            depth=settings.layers,
            heads=settings.heads,
            dim_head=settings.head_size,
            nb_features=settings.features,
            ff_mult=settings.feed_forward_ratio,
            causal=True,
            cross_attend=True,
            rotary_position_emb=False,
        ).to(device.place)
    if kernel_source:
        _use_native_kernel(network, kernel_source, device.place)
    if device.compile:
        for number, (attention, feed_forward) in enumerate(network.performer.net.layers):
            feed_forward.compile()
            # Without its kernel, causal attention is a loop of 128 parts, which takes too long to compile.
            if kernel_source or number % 2:
                attention.compile()
    ct_embedding = nn.Embedding(codes, settings.width, device=device.place)
    optimiser = torch.optim.Adam([*network.parameters(), *ct_embedding.parameters()], fused=True)
    pet, ct = random_tokens(job, 2, device).flatten(1).split(1)

    def run() -> None:
        with device.autocast():
            loss = F.cross_entropy(network(pet.roll(1), context=ct_embedding(ct))[0], pet[0])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return Work(run, run)
