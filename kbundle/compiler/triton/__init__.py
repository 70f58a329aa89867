"""Triton: the back end for recipes, and the parts that captured kernels share with it."""
