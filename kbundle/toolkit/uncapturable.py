"""The one way in which any part of the toolkit gives a build up."""


class Uncapturable(Exception):
    """kbundle cannot be sure what a build does. The text completes "NAME is left out, since"."""
