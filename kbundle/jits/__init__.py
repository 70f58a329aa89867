"""An adapter for each row of `hooks/table.py`. Only these know a JIT's private names."""
