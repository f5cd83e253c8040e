"""The Modality and Detector interfaces, and all that is written once on top of them."""
