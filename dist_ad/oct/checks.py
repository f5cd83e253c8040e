"""The tests of whether a picture is one upright B-scan with a visible retina. See docs/competence-oct.md."""

from dist_ad.evaluation.competence import Check


def _at_least(reading: str, low: float, below: float, finding: str, style: str = ".2f") -> Check:
    """`below` puts the limit that ordinary macular scans teach near `low`. Noisier or wider scans teach a lower one."""
    complaint = f"{finding.replace('{}', f'{{value:{style}}}')}, and the limit is {{limit:{style}}}."
    return Check(reading=reading, complaint=complaint, low=low, below=below, by_ratio=True)


CHECKS = (
    Check(reading="b_scans", complaint="Number: the picture holds {value:.0f} B-scans. Save each on its own.", high=1),
    _at_least("contrast", 15, 10, "Contrast: no retina is visible. Its brightest band stands out by {} greys", ".0f"),
    Check(
        reading="uprightness",
        complaint="Orientation: it is upside down, turned, or no B-scan. "
        "Its band is sharper above than below by {value:.2f}, and the limit is {limit:.2f}.",
        low=0.2,
    ),
    Check(
        reading="flatness",
        complaint="Texture: {value:.0%} of what is bright has no grain, as in a drawing. The limit is {limit:.0%}.",
        high=0.12,
        above=0.12,
    ),
    Check(
        reading="gaps",
        complaint="Texture: {value:.0%} of its band is bare background, as in writing. The limit is {limit:.0%}.",
        high=0.25,
        above=0.25,
    ),
    Check(
        reading="thickness",
        complaint="Thickness: tissue fills {value:.0%} of its height, and the limit is {limit:.0%}.",
        low=0.04,
        high=0.6,
        below=5,
        above=3,
        by_ratio=True,
    ),
    Check(
        reading="stray",
        complaint="One band: {value:.0%} of what is bright lies outside its main band, and the limit is {limit:.0%}.",
        high=0.28,
        above=0.28,
    ),
    _at_least("coverage", 0.5, 2, "Coverage: an even band crosses {} of its width", ".0%"),
    _at_least("reach", 0.5, 2, "Reach: at the sides its band keeps {} of its strength", ".0%"),
    _at_least("vitreous", 0.6, 1.67, "Vitreous: dark space lies above {} of its band", ".0%"),
    _at_least("likeness", 0.6, 1.5, "Likeness: its columns agree with each other by {}"),
    _at_least("continuity", 0.5, 1.75, "Continuity: its lines run on from column to column by {}"),
    _at_least("layering", 0.08, 6.5, "Layers: those of its band differ by {}"),
    _at_least("epithelium", 0.12, 3.8, "Epithelium: a thin bright line under other tissue stands out by {}"),
    _at_least("resemblance", 0.15, 4.5, "Resemblance: its signs of a retina come to {} together"),
)
