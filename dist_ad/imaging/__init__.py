"""Voxels with their geometry: DICOM, SUV, NIfTI and resampling."""
