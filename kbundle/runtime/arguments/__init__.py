"""Arrays, other frameworks' objects, and their checking and packing."""
