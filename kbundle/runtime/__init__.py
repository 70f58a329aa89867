"""Turns a call into a launch. Importing it imports no compiler, NumPy or framework."""
