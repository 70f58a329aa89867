"""The command line: parses, calls one pipeline function, and renders its report."""
