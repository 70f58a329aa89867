"""A CUDA toolkit whose `nvcc` and `ninja` are kbundle's, so that any program's builds can be seen.

A served build starts a new Python, which runs `stand_in`. That module and those that it imports use
no dataclasses, typing or pathlib, since importing those would double its start-up time.
"""
