"""Running a parallelized model inside the training loops of other libraries."""
