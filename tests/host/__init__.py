from tests.host.program import HostError, HostProgram, require_compiler

__all__ = ["HostError", "HostProgram", "require_compiler"]
