"""Writes synthetic DICOM: classic and Enhanced images, RTSTRUCT and SEG."""

import highdicom
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

#: 70 kg, and 350 MBq one half-life before the scan.
SUV_PER_BQML = 70_000 / 175e6
TRACER = {
    "Radiopharmaceutical": "Fluorodeoxyglucose",
    "RadionuclideTotalDose": "350000000",
    "RadionuclideHalfLife": "6600",
    "RadiopharmaceuticalStartTime": "101000",
}


def item(**facts):
    dataset = Dataset()
    dataset.update(facts)
    return dataset


def _dataset(sop_class, modality, **facts):
    dataset = item(
        SOPClassUID=sop_class, SOPInstanceUID=generate_uid(), Modality=modality, SeriesInstanceUID=generate_uid()
    )
    dataset.update({"PatientID": "p1", "PatientName": "Secret^Name", "PatientBirthDate": "19510203", "PatientSex": "F"})
    dataset.update({"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4", "StudyID": "1", "AccessionNumber": ""})
    dataset.update({"StudyDate": "20250102", "SeriesDate": "20250102", "ReferringPhysicianName": "", "SeriesNumber": 1})
    dataset.update(dict.fromkeys(("StudyTime", "SeriesTime", "AcquisitionTime"), "120000") | facts)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    return dataset


def _text(values):
    return [f"{value:.8g}" for value in values]


def slices(volume, modality, tracer=None, **facts):
    """Each slice of a PET has its own slope."""
    affine, spacing, series = np.diag([-1, -1, 1, 1]) @ volume.affine, volume.grid.spacing_mm, generate_uid()
    sop_class = pydicom.uid.PositronEmissionTomographyImageStorage if modality == "PT" else pydicom.uid.CTImageStorage
    datasets = []
    for number, plane in enumerate(volume.voxels.transpose(2, 1, 0)):
        own = {"RescaleSlope": 1, "RescaleIntercept": -2000}
        if modality == "PT":
            plane, own = plane / SUV_PER_BQML, {"Units": "BQML", "DecayCorrection": "START", "PatientWeight": 70}
            own |= {
                "RescaleSlope": f"{max(plane.max(), 1) / 60000:.6g}",
                "RescaleIntercept": 0,
                "CorrectedImage": ["ATTN", "DECY"],
            }
            own["RadiopharmaceuticalInformationSequence"] = [item(**TRACER | (tracer or {}))]
        own |= {
            "SeriesInstanceUID": series,
            "PixelSpacing": _text(spacing[1::-1]),
            "SliceThickness": f"{spacing[2]:.6g}",
        }
        own["ImageOrientationPatient"] = _text((affine[:3, :2] / spacing[:2]).T.ravel())
        own["ImagePositionPatient"] = _text((affine @ [0, 0, number, 1])[:3])
        dataset = _dataset(
            sop_class, modality, **own | {"ImageType": ["ORIGINAL", "PRIMARY"], "InstanceNumber": number} | facts
        )
        stored = ((plane - float(dataset.RescaleIntercept)) / float(dataset.RescaleSlope)).round().astype(np.uint16)
        dataset.set_pixel_data(stored, "MONOCHROME2", 16)
        datasets.append(dataset)
    return datasets


def save(folder, datasets):
    """Under names that say nothing, in no order."""
    folder.mkdir(parents=True, exist_ok=True)
    for dataset in datasets:
        dataset.save_as(folder / f"f{dataset.SOPInstanceUID[-12:]}".replace(".", ""), enforce_file_format=True)
    return datasets


def enhanced(classic):
    """As the Enhanced PET object of PS3.3 A.56 has it: the dose in MBq, and the units in a mapping."""
    first = classic[0]
    dataset = _dataset(pydicom.uid.EnhancedPETImageStorage, "PT", PatientWeight=70, AttenuationCorrected="YES")
    dataset.DecayCorrected, dataset.DecayCorrectionDateTime, dataset.SeriesTime = "YES", "20250102120000", "150000"
    tracer = item(
        RadionuclideTotalDose=350, RadionuclideHalfLife=6600, RadiopharmaceuticalStartDateTime="20250102101000"
    )
    dataset.RadiopharmaceuticalInformationSequence = [tracer]
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PixelMeasuresSequence=[item(PixelSpacing=first.PixelSpacing)],
            PlaneOrientationSequence=[item(ImageOrientationPatient=first.ImageOrientationPatient)],
        )
    ]
    units = [item(CodeValue="Bq/ml", CodingSchemeDesignator="UCUM", CodeMeaning="Becquerels/milliliter")]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=one.ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=0, RescaleType="US")],
            RealWorldValueMappingSequence=[
                item(
                    RealWorldValueSlope=float(one.RescaleSlope),
                    RealWorldValueIntercept=0.0,
                    MeasurementUnitsCodeSequence=units,
                )
            ],
        )
        for one in classic[::-1]
    ]
    dataset.set_pixel_data(np.stack([one.pixel_array for one in classic[::-1]]), "MONOCHROME2", 16)
    return dataset


def segmentation(sources, masks):
    """`masks` by label, each on the grid of `sources`."""
    kind = codes.SCT.Tissue
    segments = [highdicom.seg.SegmentDescription(n, label, kind, kind, "MANUAL") for n, label in enumerate(masks, 1)]
    pixels = np.stack([mask.transpose(2, 1, 0) for mask in masks.values()], -1)
    return highdicom.seg.Segmentation(
        sources, pixels, "BINARY", segments, generate_uid(), 9, generate_uid(), 1, "a", "b", "c", "d"
    )


def structure_set(sources, affine, boxes):
    """`boxes` by name: lists of (x0, x1, y0, y1, slice) in voxels."""
    reference = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=sources[0].SeriesInstanceUID)])
    dataset = _dataset(pydicom.uid.RTStructureSetStorage, "RTSTRUCT", StudyInstanceUID="1.2.99")
    dataset.ReferencedFrameOfReferenceSequence = [item(RTReferencedStudySequence=[reference])]
    dataset.StructureSetROISequence = [item(ROINumber=number, ROIName=name) for number, name in enumerate(boxes, 1)]

    def contour(x0, x1, y0, y1, z):
        corners = [[x - 0.5, y - 0.5, z, 1] for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))]
        return item(
            ContourGeometricType="CLOSED_PLANAR",
            ContourData=_text((corners @ affine.T * [-1, -1, 1, 1])[:, :3].ravel()),
        )

    dataset.ROIContourSequence = [
        item(ReferencedROINumber=number, ContourSequence=[contour(*box) for box in own])
        for number, own in enumerate(boxes.values(), 1)
    ]
    return dataset
