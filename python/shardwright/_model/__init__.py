"""Parallelizing a model: its parameters, its inputs and its blocks."""
