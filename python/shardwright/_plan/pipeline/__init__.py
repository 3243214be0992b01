"""Running a plan's pipeline stages."""
