"""sw.verify."""
