#!/usr/bin/env python3
"""The `shardwright` command of a build without the planner: the subcommands that need only Python."""

from shardwright_cli.__main__ import main

main()
