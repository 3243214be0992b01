"""The parts of the `shardwright` command that need Python. Only the modules that use torch import it."""
