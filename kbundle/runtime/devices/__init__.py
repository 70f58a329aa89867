"""The CUDA driver and the dry device, behind one interface."""
