"""Holds an adapter for each JIT in `hooks/table.py`. Only adapters use a JIT's private names."""
