"""What the languages whose kernels are Python functions share."""
