"""Keeps a dry run from changing the user's files, since whatever it would save is made up.

The Linux kernel enforces the isolation, so it holds for every child process, and after kbundle is
killed. It guards against accidents, and is not a sandbox for hostile code.
"""
