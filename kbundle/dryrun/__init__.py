"""Runs a PyTorch program that uses CUDA on a machine with no GPU."""
