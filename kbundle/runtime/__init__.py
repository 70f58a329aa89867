"""From a call to a launch. Nothing here imports a compiler, NumPy or a framework up front."""
