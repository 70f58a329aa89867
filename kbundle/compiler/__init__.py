"""From recipes to modules: back ends, batching, workers and the cache."""
