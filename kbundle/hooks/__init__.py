"""Hooks kbundle into a program that never imports it."""
