"""What a program builds with nvcc or ninja: how that is recorded, checked and served.

The program runs those tools as processes, so nothing here patches it. `kbundle.toolkit` stands in
for them, and hands each call that is no hit to `recording`, `checking` or `serving`.
"""
