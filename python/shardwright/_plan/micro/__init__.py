"""Micro-batches that add up to one device's step. docs/internals/micro-batches.md explains how."""
