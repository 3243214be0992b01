"""Watching a program: its traffic, its layouts, and whether its ranks agree."""
