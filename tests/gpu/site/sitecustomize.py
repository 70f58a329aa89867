"""Gives every Python process of a rehearsal the machine that `rehearsal.environment` describes."""

from tests.gpu import rehearsal

rehearsal.start()
