"""Races on a GPU, and the record of their winners."""
