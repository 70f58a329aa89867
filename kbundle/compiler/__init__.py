"""Reads recipes and compiles them into modules: back ends, batching, workers and the cache."""
