"""Writes the C for every entry point of a library that has no body of its own in `c/`.

No function may return success and leave an output unwritten. So each gets a body that accounts for
every pointer that it could write through, or else one that fails by name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_PROTOTYPE = re.compile(r"([\w\s*]+?)\b(\w+)\s*\(([^(){};]*)\)\s*;")
_ATTRIBUTE = re.compile(r"__attribute__\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)|\bextern\b")
_NAMED = re.compile(r".*[\w*]\s*\b(\w+)\s*(\[\w*\])?", re.S)
_SIZE_QUERY = re.compile(r".*(_bufferSize|Get\w*Sizes?)(_v\d+|Ext)?")
_WEAK = "__attribute__((weak))"


@dataclass(frozen=True)
class Policy:
    refusal: int
    """The status that means "not supported"."""
    harmless: str = "(?!)"
    """Matches the functions that may succeed with nothing done. Their pointers are inputs."""
    writing: str = "(?!)"
    """Matches the functions that write only to the device memory in their first argument."""
    computes: bool = False
    """Whether the other functions compute on the device, and write through non-const pointers."""
    optional: bool = False
    """Whether programs work as well without the library, so that a refusal is not reported."""


class Prototype(NamedTuple):
    result: str
    name: str
    parameters: list[str]


def prototypes(preprocessed: str) -> dict[str, Prototype]:
    found = {}
    for statement in _ATTRIBUTE.sub("", preprocessed).split(";"):
        tail = statement.rpartition("}")[2].strip() + ";"
        if not tail.startswith("typedef") and (match := _PROTOTYPE.fullmatch(tail)):
            parameters = [item.strip() for item in match[3].split(",")]
            found[match[2]] = Prototype(" ".join(match[1].split()), match[2], parameters)
    return found


def definitions(names: list[str], declared: dict[str, Prototype], policy: Policy) -> Iterator[str]:
    """Yield a C definition for each name. They are weak, so a definition in `c/` overrides them."""
    for index, name in enumerate(names):
        refusal = f'dry_refuse("call {name}", {policy.refusal})'
        refusal = str(policy.refusal) if policy.optional else refusal
        result, parameters, body = "long", "void", f"return {refusal};"
        prototype = declared.get(name)
        if prototype and "char" in prototype.result:
            result, body = "const char *", "return dry_message();"
        elif re.fullmatch(policy.harmless, name):
            body = "return 0;"
        elif re.fullmatch(policy.writing, name):
            parameters, body = "void *to", "return to ? dry_write(to) : 0;"
        elif prototype and policy.computes and re.search("Status_t|Result", prototype.result):
            steps = [_step(name, parameter, refusal) for parameter in prototype.parameters]
            parameters, body = ", ".join(prototype.parameters), f"{' '.join(steps)} return 0;"
        # The function has another name in C, so that it need not match the header's declaration.
        head = f"{result} entry{index}({parameters})"
        yield f'{_WEAK} {head} __asm__("{name}");\n{head} {{ {body} }}\n'


def _step(function: str, parameter: str, refusal: str) -> str:
    """Return the C statement that fills in, records or refuses one output parameter.

    The statement is empty for a parameter that needs none.
    """
    depth = parameter.count("*") + parameter.count("[")
    if not depth or re.match(r"[^*]*\bconst\b", parameter):
        return ""
    if not (named := _NAMED.fullmatch(parameter)):
        return f"return {refusal};"
    name, kind = named[1], parameter.partition("*")[0].strip()
    if depth == 1 and re.search("Create|_create", function) and re.fullmatch(r"cu\w+_t", kind):
        return f"*{name} = dry_handle();"
    if depth == 1 and kind in ("int", "size_t") and _SIZE_QUERY.fullmatch(function):
        return f"if ({name} && dry_find({name}).place < DEVICE) *{name} = 1;"
    if _SIZE_QUERY.fullmatch(function):
        return ""
    # An array of pointers is in device memory and cannot be read, so any address may be written.
    also = " dry_write(NULL);" if depth > 1 else ""
    return f"if (!dry_output((void *){name})) return {refusal};{also}"
