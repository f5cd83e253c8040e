"""The work of the stages `template` and `resample`.

The last bits of a product depend on the number of threads that share it, so each scan is given exactly one.
"""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from dist_ad.data.listings import read_listing
from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed.threads import for_each, in_helpers
from dist_ad.errors import log, raise_for_failed_cases
from dist_ad.files import remove_drafts
from dist_ad.imaging.volume import Volume
from dist_ad.networks.weights import holds_weights, load_weights, save_weights
from dist_ad.pet.modality import PET
from dist_ad.pet.scan import PetCase
from dist_ad.pet.space.registration import Sketch, sketch
from dist_ad.pet.space.template import Template
from dist_ad.pet.space.view import onto, view
from dist_ad.pet.space.volumes import OUTLINES, VIEWS, open_template
from dist_ad.pet.stages import LearnTemplate, Resample
from dist_ad.pipeline.job import TRAIN
from dist_ad.pipeline.shard import listed
from dist_ad.stage import WEIGHTS, StageContext

TEMPLATE_SCANS = 48


def learn_template(stage: LearnTemplate, context: StageContext) -> None:
    template = Template(stage.use_ct)
    if stage.init_from and holds_weights(stage.init_from, "template."):
        # The networks have learned where things lie in their own space.
        load_weights(template, stage.init_from, prefix="template.")
    else:
        store = PET.store(context.inputs[TRAIN].parent / "store")
        cases = sorted(read_listing(context.inputs[TRAIN], store), key=lambda case: store.content_digest(case.name))
        cases = [case for case in cases if case.has_ct or not stage.use_ct]

        def read(case: PetCase) -> tuple[Sketch, np.ndarray]:
            scan = case.read()
            return sketch(scan, stage.use_ct), scan.suv.as_ras().grid.spacing_mm

        with threadpool_limits(1, "blas"):
            sketches, spacings = zip(*in_helpers(read, cases[:TEMPLATE_SCANS]), strict=True)
            template.learn(sketches, np.median(spacings, axis=0), stage.field_of_view)
    log.info(f"template: the model's voxels are {' x '.join(f'{side:g}' for side in template.spacing_mm)} mm")
    save_weights(context.out / WEIGHTS, template.state_dict())


def resample(stage: Resample, context: StageContext) -> None:
    template, masks = open_template(context), VolumeStore(context.out / "masks", OUTLINES, create=True)
    remove_drafts(masks.root)

    def add(views: VolumeStore, case: PetCase) -> list[str]:
        seen = view(scan := case.read(), stage.field_of_view, template)
        if scan.mask is not None and scan.mask.any():
            outline = onto(Volume(scan.mask.astype(np.float32), scan.suv.affine), seen.grid, 0)
            masks.write(case.name, {"mask": (outline > outline.max() / 2).byte().numpy()}, {})
        arrays = {"pet": seen.suv.clamp(max=65504).half().numpy()}
        arrays |= {} if seen.ct is None else {"ct": seen.ct.round().short().numpy()}
        views.write(case.name, arrays, {"affine": seen.grid.affine.tolist()})
        return seen.warnings

    work: dict[str, partial[list[str]]] = {}
    for split in ("train", "val"):
        views = VolumeStore(context.out / split, VIEWS, create=True)
        cases = listed(PET, context.inputs[f"shard/{split}.json"])
        remove_drafts(views.root)
        work |= {case.name: partial(add, views, case) for case in cases if case.name not in views}
    with threadpool_limits(1, "blas"):
        raise_for_failed_cases(for_each("resample", work))
