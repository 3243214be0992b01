"""Saving and loading: checkpoints and pretrained weights."""
