"""Races candidates on a GPU, and records the winners."""
