"""Sessions, journals, traces and the miss log: observers of the runtime."""
