"""The plugin, meshes and sharded tensors, on which all else builds."""
