"""The kernels that a program asks of its JITs, whichever those are."""
