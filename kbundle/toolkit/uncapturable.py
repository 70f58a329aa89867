"""Defines the error with which any part of the toolkit gives up capturing a build."""


class Uncapturable(Exception):
    """kbundle cannot be sure what a build does. The text completes "NAME is left out, since"."""
