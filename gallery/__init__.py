"""Small programs on real packages. Each folder holds one, and its recipe."""
