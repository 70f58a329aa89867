"""Finds the parameters that a kernel may write through, whichever way its branches go."""

from collections import defaultdict

from kbundle.dryrun.computing.ir import Operation

STORES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas")
_EXITS = ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_TABLE = ("", "an address that was an integer")


def written_by(kernel: Operation, functions: dict[str, Operation]) -> tuple[set[int], bool]:
    """Return the positions of the parameters that the kernel may write through.

    The second result says whether it may also write through an address that was an integer, such as
    one loaded from a table.
    """
    sources: defaultdict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)
    pending = []
    for symbol, function in functions.items():
        for operation in function.inside():
            name, operands = operation.name, [(symbol, found) for found in operation.operands]
            results = [(symbol, found) for found in operation.results]
            flows: list[tuple[list[tuple[str, str]], list[tuple[str, str]]]] = []
            # Code that receives an address as an integer may write through it.
            if name in (*STORES, "tt.ptr_to_int"):
                pending.append(operands[0])
            elif name in ("tt.int_to_ptr", "tt.elementwise_inline_asm", "tt.extern_elementwise"):
                pending += operands if any(kind.is_pointer for kind in operation.types) else []
                flows = [(results, [_TABLE])] if operation.types[-1].is_pointer else []
            elif name == "tt.call":
                callee = operation.symbol
                parameters = functions[callee].regions[0][""].parameters
                flows = [([(callee, p)], [o]) for p, o in zip(parameters, operands, strict=True)]
                flows.append((results, [(callee, "returned")]))
            elif name == "tt.return":
                flows = [([(symbol, "returned")], operands)]
            elif name.startswith("cf."):
                blocks = (function.regions[0][label] for label, _ in operation.targets())
                flows = [([(symbol, p) for b in blocks for p in b.parameters], operands)]
            elif operation.regions:
                blocks = (block for region in operation.regions for block in region.values())
                carried = [(symbol, p) for block in blocks for p in block.parameters]
                exits = (found for found in operation.inside() if found.name in _EXITS)
                operands += [(symbol, given) for found in exits for given in found.operands]
                flows = [(results + carried, operands)]
            elif name != "tt.load" and any(kind.is_pointer for kind in operation.types):
                flows = [(results, operands[:1] if name == "tt.addptr" else operands)]
            for targets, origins in flows:
                for target in targets:
                    sources[target].update(origins)
    reached = set(pending)
    while pending:
        pending += (new := sources[pending.pop()] - reached)
        reached |= new
    parameters = kernel.regions[0][""].parameters
    places = {place for place, name in enumerate(parameters) if (kernel.symbol, name) in reached}
    return {place for place in places if kernel.types[place].is_pointer}, _TABLE in reached
