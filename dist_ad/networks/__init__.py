"""The blocks that several detectors share, and the device that they run on."""
