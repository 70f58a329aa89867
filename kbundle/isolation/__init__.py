"""Keeps a dry run from changing the user's files, since whatever it would save is made up.

The kernel does the work, so it holds for every child process and after kbundle is killed. It
guards against accidents, and is no sandbox for hostile code.
"""
