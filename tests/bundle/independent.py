"""A second reader, which follows docs/format.md and shares no code with the first."""

import functools
import hashlib
import json
import struct

import zstandard


def read(data):
    """All records by key, and all cubins by number."""
    unpack = functools.partial(_unpack, data)
    magic, version, offset, stored, _ = struct.unpack_from("<8sIQII", data)
    assert (magic, offset + stored) == (b"\x89KBUNDLE", len(data))
    assert version in (1, 2, 3, 4)
    assert hashlib.sha256(data[:28] + data[offset:]).digest() == data[28:60]
    pages = json.loads(zstandard.decompress(data[offset:]))["pages"]
    records = {tuple(key): value for _, part in pages for key, value in json.loads(unpack(part))}
    modules = []
    while record := records.get(("module", len(modules))):
        base = None if record["base"] is None else modules[record["base"]]
        modules.append(unpack(record["part"], base))
    return records, modules


def host_code(data, records):
    """In version 3, the bytes of each entry, by its JIT, key and variant."""
    found = {}
    for (_, jit, _), record in (item for item in records.items() if item[0][0] == "host"):
        rest = _unpack(data, record["part"], record["base"] and _unpack(data, record["base"]))
        for entry in record["entries"]:
            found[jit, entry["key"], entry["variant"]] = rest[: entry["size"]]
            rest = rest[entry["size"] :]
    return found


def _unpack(data, part, base=None):
    offset, stored, size, sha256 = part
    frame = data[offset : offset + stored]
    assert hashlib.sha256(frame).hexdigest() == sha256
    history = base and zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT)
    content = zstandard.ZstdDecompressor(dict_data=history).decompress(frame)
    assert len(content) == size
    return content


def kernels(records):
    """The record of each declared kernel, by its name."""
    found = {key[1]: record for key, record in records.items() if key[0] == "kernel"}
    for record in (record for key, record in records.items() if key[0] == "group"):
        name = ""
        for dropped, added in zip(record["names"][::2], record["names"][1::2], strict=True):
            found[name := name[: len(name) - dropped] + added] = record
    return found


def candidates(records):
    """The stable hash, target and module of each, whatever its kind."""
    declared = kernels(records)
    for (tag, *key), record in records.items():
        if tag == "candidate":
            params = _numbered(declared[key[0]]["rules"], key[2])
        elif tag == "specialization":
            params = {name: _spelled(argument) for name, argument in record["arguments"]}
            for name, value in record["options"].items():
                params[f"options.{name}" if name in params else name] = _spelled({"is": value})
            params |= {f"env.{name}": value for name, value in record["environment"].items()}
        else:
            continue
        yield _stable_hash(key[0], params), key[1], record["module"]


def _numbered(rules, ordinal):
    params = {}
    for axis in reversed(rules["params"] + rules["tune"]):
        ordinal, row = divmod(ordinal, len(axis["rows"]))
        params.update(zip(axis["names"], axis["rows"][row], strict=True))
    return params


def _spelled(argument):
    if isinstance(argument, str):
        return argument
    value = argument["is"]
    if isinstance(value, dict):
        return value["text"]
    return value if isinstance(value, int | float) else repr(value)


def _stable_hash(kernel, params):
    fields = ["kbundle-candidate-1", kernel]
    for name, value in sorted(params.items()):
        if isinstance(value, float):
            fields += [name, "f:" + struct.pack(">d", value).hex()]
        else:
            tag = {bool: "b", int: "i", str: "s"}[type(value)]
            fields += [name, f"{tag}:{str(value).lower() if tag == 'b' else value}"]
    text = b"".join(b"%d:%b," % (len(field.encode()), field.encode()) for field in fields)
    return hashlib.sha256(text).hexdigest()[:32]


def artifacts(data, records):
    """By its digest, each artifact of a bundle's builds."""
    found = {}
    for key, record in records.items():
        if key[0] == "host" and record["part"]:
            base = record["base"] and _unpack(data, record["base"])
            whole, own = _unpack(data, record["part"], base), {}
            for item in (item for build in record["builds"] for item in build.get("artifacts", ())):
                if item["sha256"] not in own:
                    own[item["sha256"]], whole = whole[: item["size"]], whole[item["size"] :]
            found |= own
    assert all(hashlib.sha256(content).hexdigest() == name for name, content in found.items())
    return found
