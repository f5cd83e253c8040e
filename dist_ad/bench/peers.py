"""The same work through MONAI, performer-pytorch and taming-transformers, with the same network shapes."""

import contextlib
import io
import math
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.bench.workloads import MARKED_FRACTION, Work, random_tokens, random_volumes, scoring_work
from dist_ad.networks.runtime import Device
from dist_ad.oct.detectors.vqgan.settings import VqganJob
from dist_ad.pet.detectors.performer.settings import PerformerJob, VqganNetwork


def import_monai() -> Any:
    """MONAI 1.6 marks some classes that are not timed here with a decorator which PyTorch has removed."""
    vars(torch.jit).setdefault("interface", lambda kind: kind)
    return import_module("monai")


def monai_vqvae(settings: VqganNetwork) -> Any:
    """With the paper's 1x1x1 second convolution in each residual block, and its one dropout."""
    vqvae = import_monai().networks.nets.vqvae
    stages, codebook = len(settings.widths), settings.codebook
    network = vqvae.VQVAE(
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
    for unit in [module for module in network.modules() if isinstance(module, vqvae.VQVAEResidualUnit)]:
        unit.conv2 = nn.Conv3d(unit.in_channels, unit.in_channels, 1)
    network.decoder.blocks.insert(len(network.decoder.blocks) - 1, nn.Dropout3d(settings.dropout))
    return network


def _training(network: nn.Module, loss: Callable[[], Tensor], device: Device) -> Work:
    optimiser = torch.optim.Adam(network.parameters(), fused=True)

    def run() -> None:
        with device.autocast():
            value = loss()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()

    return Work.of(run)


def _tuned(network: Any, device: Device, layout: torch.memory_format | None) -> Any:
    network.to(device.place)
    if layout:
        network.to(memory_format=layout)
    if device.compile:
        network.encoder.compile()
        network.decoder.compile()
    return network


def _monai(job: PerformerJob, device: Device, channels_last: bool) -> Any:
    return _tuned(monai_vqvae(job.pet_vqgan.network), device, torch.channels_last_3d if channels_last else None)


def vqgan3d_step(job: PerformerJob, device: Device, channels_last: bool) -> Work:
    network = _monai(job, device, channels_last).train()
    volumes = random_volumes(job, job.pet_vqgan.training.batch_size, device)[:, None]

    def loss() -> Tensor:
        images, commitment = network(volumes)
        return F.mse_loss(images.float(), volumes) + commitment

    return _training(network, loss, device)


def taming_autoencoder(job: VqganJob) -> Any:
    from taming.modules.diffusionmodules.model import Decoder, Encoder

    settings, side = job.vqgan.network, job.vqgan.side
    shape = {"ch": settings.widths[0], "ch_mult": [width // settings.widths[0] for width in settings.widths]}
    shape |= {"num_res_blocks": settings.residual_blocks, "attn_resolutions": [side // settings.stride]}
    shape |= {"resolution": side, "z_channels": settings.dimension}
    with contextlib.redirect_stdout(io.StringIO()):
        parts = [part(in_channels=1, out_ch=1, double_z=False, **shape) for part in (Encoder, Decoder)]
    return nn.ModuleDict(dict(zip(("encoder", "decoder"), parts, strict=True)))


def vqgan2d_step(job: VqganJob, device: Device, channels_last: bool) -> Work:
    """Without the quantiser and the making of negatives, which our step includes."""
    network = _tuned(taming_autoencoder(job), device, torch.channels_last if channels_last else None)
    images = torch.rand(3 * job.vqgan.training.batch_size, 1, job.vqgan.side, job.vqgan.side, device=device.place)
    return _training(network, lambda: F.l1_loss(network.decoder(network.encoder(images)).float(), images), device)


def score(job: PerformerJob, device: Device, channels_last: bool) -> Work:
    network = _monai(job, device, channels_last)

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
    for file in ["causal_product_cpu.cpp", *(["causal_product_cuda.cu"] if place.type == "cuda" else [])]:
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


def _performer(job: PerformerJob, device: Device, tf32: bool, kernel_source: Path | None) -> Any:
    from performer_pytorch import PerformerLM

    settings, codes = job.performer.network, job.pet_vqgan.network.codebook.codes
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    with contextlib.redirect_stdout(io.StringIO()):
        network = PerformerLM(
            num_tokens=codes,
            max_seq_len=math.prod(job.model.token_grid),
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
    network.ct_embedding = nn.Embedding(codes, settings.width, device=device.place)
    return network


def performer_step(job: PerformerJob, device: Device, tf32: bool, kernel_source: Path | None) -> Work:
    network = _performer(job, device, tf32, kernel_source)
    pet, ct = random_tokens(job, 2 * job.performer.training.batch_size, device).flatten(1).chunk(2)

    def loss() -> Tensor:
        return F.cross_entropy(network(pet.roll(1), context=network.ct_embedding(ct)).flatten(0, 1), pet.flatten())

    return _training(network, loss, device)


def scan(job: PerformerJob, device: Device, tf32: bool, kernel_source: Path | None) -> Work:
    """Healing alone, extrapolated. It keeps no state, so each marked token takes a pass over what lies before it."""
    network = _performer(job, device, tf32, kernel_source).eval()
    pet, ct = random_tokens(job, 2, device).flatten(1).split(1)

    @torch.no_grad()
    def run() -> None:
        with device.autocast():
            network(pet[:, : pet.shape[1] // 2], context=network.ct_embedding(ct))

    return Work.of(run, times=round(MARKED_FRACTION * pet.shape[1]) * job.sampling.sequences)
