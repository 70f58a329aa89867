"""Compiles captured kernels from their descriptions, without the program that they came from."""

from kbundle.compiler.captured.compiling import CapturedJob, compile_captured

__all__ = ["CapturedJob", "compile_captured"]
