"""Lists the providers, in the order in which a bundle stores their modules."""

from kbundle.providers.captured.provider import Captured
from kbundle.providers.declared.provider import Declared
from kbundle.providers.provider import Provider

PROVIDERS: tuple[type[Provider], ...] = (Captured, Declared)
