"""A second reader, which follows docs/format.md and shares no code with the first."""

import hashlib
import json
import struct

import zstandard


def read(data):
    """All records by key, and all cubins by number."""

    def unpack(part, base=None):
        offset, stored, size, sha256 = part
        frame = data[offset : offset + stored]
        assert hashlib.sha256(frame).hexdigest() == sha256
        history = base and zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT)
        content = zstandard.ZstdDecompressor(dict_data=history).decompress(frame)
        assert len(content) == size
        return content

    magic, version, offset, stored, _ = struct.unpack_from("<8sIQII", data)
    assert (magic, version, offset + stored) == (b"\x89KBUNDLE", 1, len(data))
    assert hashlib.sha256(data[:28] + data[offset:]).digest() == data[28:60]
    pages = json.loads(zstandard.decompress(data[offset:]))["pages"]
    records = {tuple(key): value for _, part in pages for key, value in json.loads(unpack(part))}
    modules = []
    while record := records.get(("module", len(modules))):
        base = None if record["base"] is None else modules[record["base"]]
        modules.append(unpack(record["part"], base))
    return records, modules
