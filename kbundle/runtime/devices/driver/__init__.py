"""The only package that calls the CUDA driver. Importing it makes no driver call.

Everything runs in the devices' primary contexts, which PyTorch, CuPy and JAX use too.
"""

from kbundle.runtime.devices.driver.api import require, version
from kbundle.runtime.devices.driver.discovery import forget, gpu, gpus
from kbundle.runtime.devices.driver.events import Event
from kbundle.runtime.devices.driver.real import Gpu

__all__ = ["Event", "Gpu", "forget", "gpu", "gpus", "require", "version"]
