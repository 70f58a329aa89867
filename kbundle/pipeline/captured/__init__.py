"""Captured kernels in the pipeline: from journals to traces, and from traces to a bundle."""
