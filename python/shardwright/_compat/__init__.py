"""Fitting in with PyTorch's internals and with other libraries."""
