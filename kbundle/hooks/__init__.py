"""How kbundle gets into a program that never mentions it."""
