"""Libraries, kernels, prepared launches, graphs, and what they keep loaded."""
