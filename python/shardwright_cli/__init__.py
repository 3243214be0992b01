"""The parts of the shardwright command that need Python."""
