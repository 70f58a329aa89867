"""The kernels that a recipe lists, as source or as ready code."""
