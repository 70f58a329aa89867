"""Reads ELF files, cubins and fatbins."""
