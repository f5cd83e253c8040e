"""Sharding NIfTI scans: read the PET and its finer CT, bring the CT onto the PET's grid, and save both."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from dist_ad.bench.peers import import_monai
from dist_ad.bench.workloads import Work
from dist_ad.distributed.threads import MOST_WORKERS, cores
from dist_ad.imaging.resample import resample
from dist_ad.imaging.volume import Grid, Volume
from dist_ad.networks.runtime import Device
from dist_ad.pet.detectors.performer.settings import PerformerJob
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom
from dist_ad.pipeline.shard import find_cases, shard

SCANS = 4
PET_GRID, CT_GRID = ((168, 168, 160), (4.07, 4.07, 5)), ((512, 512, 160), (0.98, 0.98, 5))


def _scans() -> tempfile.TemporaryDirectory[str]:
    """With noise, so that they compress as real scans do."""
    scratch, scan, rng = tempfile.TemporaryDirectory(), phantom(0, 8, with_lesions=True), np.random.default_rng(0)
    (first := Path(scratch.name, "raw", "0")).mkdir(parents=True)
    for name, voxels, (shape, spacing) in (("SUV", scan.suv.voxels, PET_GRID), ("CT", scan.ct, CT_GRID)):
        affine = np.diag([-spacing[0], -spacing[1], spacing[2], 1])
        affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
        values = resample(Volume(np.asarray(voxels), scan.suv.affine), Grid(shape, affine), -1000 * (name == "CT"))
        noise = rng.standard_normal(shape, np.float32)
        values = values * (1 + 0.1 * noise) if name == "SUV" else (values + 12 * noise).astype(np.int16)
        nib.save(nib.Nifti1Image(values, affine), first / f"{name}.nii.gz")
    for number in range(1, SCANS):
        first.with_name(str(number)).symlink_to(first)
    return scratch


def ours(_job: PerformerJob, _device: Device) -> Work:
    scratch, runs = _scans(), itertools.count()

    def run() -> None:
        source = Path(scratch.name, "raw")
        assert not shard(PET, source, find_cases(PET, source), Path(scratch.name, f"store{next(runs)}"))

    pet, ct = ("x".join(map(str, shape)) for shape, _ in (PET_GRID, CT_GRID))
    return Work.of(run, title=f"Shard {SCANS} NIfTI scans, PET {pet} and CT {ct}")


def monai(_job: PerformerJob, _device: Device, threads: bool, align_first: bool) -> Work:
    """It saves plain tensors, as MONAI's PersistentDataset does: no compression, checksums or flushing."""
    transforms = import_monai().transforms
    scratch, keys = _scans(), ["SUV", "CT"]
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        *([transforms.Orientationd(keys, "RAS")] if align_first else []),
        transforms.ResampleToMatchd("CT", "SUV", dtype=np.float64 if align_first else np.float32),
    ]
    pipeline, workers = transforms.Compose(steps), min(cores(), MOST_WORKERS) if threads else 1
    torch.set_num_threads(max(1, cores() // workers))

    def one(folder: Path) -> None:
        images = pipeline({key: folder / f"{key}.nii.gz" for key in keys})
        torch.save({key: images[key].as_tensor() for key in keys}, Path(scratch.name, f"{folder.name}.pt"))

    def run() -> None:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(one, Path(scratch.name, "raw").iterdir()))

    return Work.of(run)
