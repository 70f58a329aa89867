"""Ends a process that has hung."""

import subprocess


def stop(process):
    """End a process. One that is stuck in the driver may outlive even SIGKILL, and is left."""
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
