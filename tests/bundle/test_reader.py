import contextlib
import hashlib
import json
import os
import struct
from dataclasses import replace
from unittest import mock

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from kbundle import BundleDamagedError, BundleError, BundleVersionError, NotABundleError
from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build
from tests.bundle import independent
from tests.bundle.synthetic import TARGET, contents, encode

BUILDS = [
    Build.of("jit", name, {"size": size}).giving("code", graph=b"same", object=b"%d" % size)
    for name, size in [("a", 1), ("a", 2), ("b", 3)]
]
BUILDS.append(Build.of("jit", "c", {"size": 4}).failing("it cannot ship"))
SMALL = replace(contents(3), builds=BUILDS)
GOOD = encode(SMALL)


def test_what_is_written_is_read_back():
    written = contents(150)
    bundle = Bundle(encode(written))
    bundle.verify()
    assert list(bundle.variants()) == written.variants
    assert [bundle.module(n) for n in range(150)] == written.modules
    assert (bundle.families(), bundle.origin) == (written.families, written.origin)
    assert list(bundle.ordinals("k", TARGET, range(60, 70))) == list(range(60, 70))
    assert bundle.variant("k", TARGET, 150) is bundle.family("other") is None


def test_a_reader_written_from_the_specification_agrees():
    written = contents(70)
    records, modules = independent.read(encode(written))
    assert modules == [module.image for module in written.modules]
    assert records["candidate", "k", "sm_90", 69]["module"] == 69


def test_the_number_of_threads_changes_no_byte():
    assert encode(contents(20), threads=4) == encode(contents(20))


def test_similar_modules_cost_little_more_than_one():
    assert len(encode(contents(30, size=20_000))) < 1.3 * 20_000


def test_reading_one_kernel_reads_little_of_a_large_bundle(tmp_path):
    (path := tmp_path / "large.kbundle").write_bytes(encode(contents(2000)))
    with mock.patch.object(os, "pread", wraps=os.pread) as pread:
        bundle = Bundle(path)
        assert bundle.module(bundle.variant("k", TARGET, 1234).module).image.endswith(b"1234")
    assert sum(call.args[1] for call in pread.call_args_list) < path.stat().st_size / 8


def test_an_open_bundle_outlives_its_replacement(tmp_path):
    (path := tmp_path / "a.kbundle").write_bytes(GOOD)
    bundle = Bundle(path)
    (tmp_path / "new").write_bytes(encode(contents(9, size=7)))
    (tmp_path / "new").replace(path)
    assert bundle.module(2) == SMALL.modules[2]


def _damaged():
    yield from (GOOD[:length] for length in range(len(GOOD)))
    yield GOOD + b"\0"
    for position in range(len(GOOD)):
        for mask in (0x01, 0x80, 0xFF):
            yield GOOD[:position] + bytes([GOOD[position] ^ mask]) + GOOD[position + 1 :]


def test_every_truncation_and_changed_byte_fails_verification_and_never_serves_wrong_bytes():
    for data in _damaged():
        with pytest.raises(BundleError):
            Bundle(data).verify()
        for number in range(3):
            with contextlib.suppress(BundleError):
                bundle = Bundle(data)
                assert bundle.variant("k", TARGET, number) == SMALL.variants[number]
                assert bundle.module(number) == SMALL.modules[number]


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (b"", NotABundleError, "not a kbundle file"),
        (b"\x7fELF" + bytes(100), NotABundleError, "not a kbundle file"),
        (b"version https://git-lfs.github.com/spec/v1\n", NotABundleError, "git lfs pull"),
        (GOOD[:-1], BundleDamagedError, "truncated"),
        (GOOD[:8] + b"\x63" + GOOD[9:], BundleVersionError, "version 99.*Upgrade kbundle"),
    ],
)
def test_each_kind_of_bad_file_has_its_own_error(data, error, words):
    with pytest.raises(error, match=words):
        Bundle(data)


def _sealed(records, body=b""):
    """A bundle with valid checksums around any records at all."""
    text = json.dumps(records).encode()
    page = zstandard.compress(text)
    part = [60 + len(body), len(page), len(text), hashlib.sha256(page).hexdigest()]
    root = json.dumps({"name": "x", "pruned": True, "pages": [[records[0][0], part]]}).encode()
    frame = zstandard.compress(root)
    header = struct.pack("<8sIQII", GOOD[:8], 1, part[0] + len(page), len(frame), len(root))
    return header + hashlib.sha256(header + frame).digest() + body + page + frame


def _module(frame, size, base=None):
    part = [60, len(frame), size, hashlib.sha256(frame).hexdigest()]
    return _sealed(
        [[["module", 0], {"part": part, "base": base, "cuda": 13, "variables": []}]], frame
    )


@pytest.mark.parametrize(
    ("claimed", "words"), [(300 << 20, "the limit is"), (100, "does not have the size")]
)
def test_a_part_that_unpacks_past_the_limit_is_refused_unread(claimed, words):
    bomb = zstandard.compress(bytes(300 << 20), 1)
    with pytest.raises(BundleDamagedError, match=words):
        Bundle(_module(bomb, claimed)).module(0)


def test_a_bundle_that_claims_too_much_in_all_is_refused_unread():
    module = {"part": [60, 1, 200 << 20, ""], "base": None, "cuda": 13, "variables": []}
    with pytest.raises(BundleDamagedError, match="the limit is 17,179,869,184"):
        Bundle(_sealed([[["module", number], module] for number in range(100)])).verify()


def test_a_bundle_that_claims_too_much_host_code_is_refused_unread():
    entry = {"key": "k", "variant": "", "device": None, "size": 1 << 30}
    record = {"part": [60, 1, 1 << 30, ""], "base": None, "entries": [entry]}
    with pytest.raises(BundleDamagedError, match="host code unpacks to 214,748,364,800 bytes"):
        Bundle(_sealed([[["host", "jit", f"{n:03}"], record] for n in range(200)])).verify()


def test_a_module_that_is_its_own_base_is_refused():
    with pytest.raises(BundleDamagedError, match="too many others"):
        Bundle(_module(zstandard.compress(b"x"), 1, base=0)).module(0)


def _paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*path, key))


_RECORDS = [[list(key), value] for key, value in independent.read(GOOD)[0].items()]
_BODY = GOOD[60 : max(sum(r["part"][:2]) for _, r in _RECORDS if r.get("part"))]
_JUNK = st.sampled_from(
    [None, True, -1, 0, 2**70, 0.5, "", "__import__('os')", [], [[]], {}, ["x"]]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.sampled_from([path for path in _paths(_RECORDS) if len(path) > 1]), _JUNK)
def test_a_well_sealed_but_senseless_index_raises_only_bundle_errors(path, junk):
    holder = records = json.loads(json.dumps(_RECORDS))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = junk
    with contextlib.suppress(BundleError):
        bundle = Bundle(_sealed(records, _BODY))
        bundle.verify()
        assert all(len(variant.candidate.hash) == 32 for variant in bundle.variants())


def test_the_unaltered_records_seal_into_a_valid_bundle():
    bundle = Bundle(_sealed(_RECORDS, _BODY))
    bundle.verify()
    assert bundle.module(2) == SMALL.modules[2]
    assert [*map(bundle.with_inputs, bundle.builds)] == BUILDS
    assert [build.read("object") for build in bundle.builds[:3]] == [b"1", b"2", b"3"]
