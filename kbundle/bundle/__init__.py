"""The bundle file format, which docs/format.md specifies."""
