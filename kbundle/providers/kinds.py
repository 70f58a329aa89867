"""The providers. A bundle has their modules in this order."""

from kbundle.providers.captured.provider import Captured
from kbundle.providers.declared.provider import Declared
from kbundle.providers.provider import Provider

PROVIDERS: tuple[type[Provider], ...] = (Captured, Declared)
