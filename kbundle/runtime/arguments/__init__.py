"""Converts a call's arguments, checks them against a kernel's signature, and packs them."""
