"""Files, processes, locks and progress: what every layer above needs of the machine."""
