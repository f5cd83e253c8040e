"""The tests that a PET/CT scan must pass to get a verdict. See docs/competence.md."""

from dist_ad.evaluation.competence import Check

CHECKS = (
    Check(
        reading="uptake",
        complaint="Uptake: its muscle has SUV {value:.2g}, and the limit is {limit:.2g}. Check weight, dose and units.",
        low=0.25,
        high=1.45,
        below=1.9,
        above=1.9,
        widest=2,
        by_ratio=True,
    ),
    # Tumour raises it, so it has no upper limit.
    Check(
        reading="reference",
        complaint="Reference uptake: its liver and heart have SUV {value:.2g}, under {limit:.2g}. Check its tracer.",
        low=0.6,
        below=2.5,
        by_ratio=True,
    ),
    Check(
        reading="length_mm",
        complaint="Coverage: it shows {value:.0f} mm of the body, under {limit:.0f}. Check its voxel size.",
        low=250,
        below=3,
        by_ratio=True,
    ),
    Check(
        reading="assessed",
        complaint="Coverage: only {value:.0%} of the body lies where the model can assess it.",
        low=0.3,
        below=2,
        by_ratio=True,
    ),
    Check(reading="gap_mm", complaint="Gap: {value:.0f} mm of the PET are empty. Is a bed position missing?", high=30),
    Check(
        reading="seam",
        complaint="Gap: its anatomy jumps between two slices ({value:.1f} times the usual change). Is a part missing?",
        high=1.9,
        above=1.65,
        by_ratio=True,
    ),
    Check(
        reading="unmatched_mm",
        complaint="Fit of PET to CT: along {value:.0f} mm, only one of them shows the body.",
        high=75,
        above=75,
    ),
    Check(
        reading="ct_offset_mm",
        complaint="Fit of PET to CT: they would fit best with the CT moved by {value:.0f} mm.",
        high=32,
    ),
    Check(
        reading="ct_fit",
        complaint="Fit of PET to CT: their outlines correlate by {value:.2f}, under {limit:.2f}. Is it this scan's CT?",
        low=0.5,
        below=1.5,
        by_ratio=True,
    ),
    Check(reading="sidedness", complaint="Orientation: its left and right seem to be swapped.", low=-0.2, below=1),
    Check(reading="facing", complaint="Orientation: its front and back seem to be swapped.", low=-0.05, below=1),
    Check(
        reading="uprightness", complaint="Orientation: it seems to be upside down.", low=0.95, below=2, by_ratio=True
    ),
    Check(
        reading="registered",
        complaint="Anatomy: it is too short, or too unlike the training scans, to be registered to them.",
        low=0.5,
        below=0.5,
    ),
    Check(
        reading="agreement",
        complaint="Anatomy: it correlates with the training scans' by {value:.2f}, under {limit:.2f}.",
        below=0.17,
    ),
    Check(
        reading="healing",
        complaint="Healing: the model changes its typical uptake by {value:.0%}, where the limit is {limit:.0%}.",
        above=0.15,
    ),
)
