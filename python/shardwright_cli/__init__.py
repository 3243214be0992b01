"""The measurements behind `shardwright profile`. The command itself checks, fits and stores them."""
