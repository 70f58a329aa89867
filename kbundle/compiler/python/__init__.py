"""Code shared by the languages whose kernels are Python functions."""
