# The best that healing reaches alone, with no made-up lesion.
score:
  unet: false
  surprise_weight: 0.5
  atlas_weight: 0.33
