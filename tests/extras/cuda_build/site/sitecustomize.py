"""Gives every Python process below a test the machine that `machine.environment` describes."""

from tests.extras.cuda_build import machine

machine.start()
