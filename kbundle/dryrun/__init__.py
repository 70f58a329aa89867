"""Runs a program that says "cuda" with no GPU."""
