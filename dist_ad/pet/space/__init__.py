"""The model's common space, and the training images in it."""
