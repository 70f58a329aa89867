import os
import shutil

import pytest

from kbundle.compiler.cache import Cache
from tests import sample
from tests.project import Project

GROUP, NAMES = "a" * 32, [digit * 32 for digit in "012"]


def files(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def test_an_entry_copied_under_another_name_is_a_miss(tmp_path):
    cache = Cache(tmp_path, 0)
    cache.put(GROUP, NAMES[0], b"data")
    (path,) = files(tmp_path)
    shutil.copy(path, path.with_name(NAMES[1]))
    assert [cache.get(GROUP, name) for name in NAMES] == [b"data", None, None]


def test_collection_drops_the_least_recently_used(tmp_path):
    cache = Cache(tmp_path, 0)
    for name in NAMES:
        cache.put(GROUP, name, bytes(100))
    for age, path in enumerate(sorted(files(tmp_path))):
        os.utime(path, (age, age))
    cache.get(GROUP, NAMES[0])
    assert len(cache.collect(300)) == 1
    assert cache.names(GROUP) == [NAMES[0], NAMES[2]]


def test_info_gc_and_clear_count_and_spare_what_is_not_the_caches(project, cold_cache):
    sample.write(project).run("build")
    held = sum(path.stat().st_size for path in files(cold_cache))
    (mine := cold_cache / "entries" / "notes.txt").write_text("mine")

    def cache(*words):
        return project.json("cache", *words)

    assert cache("info")["bytes"] == cache("gc")["bytes"] == held
    assert 0 <= cache("gc", "--max-size", held - 1)["bytes"] < held
    assert cache("clear")["entries"] == 0
    assert files(cold_cache) == [mine]


def test_a_build_keeps_the_cache_within_its_limit(project, cold_cache, monkeypatch):
    monkeypatch.setenv("KBUNDLE_CACHE_SIZE", "1kB")
    assert sample.write(project).json("build")["compiled"] == 5
    assert sum(path.stat().st_size for path in files(cold_cache)) <= 1000
    monkeypatch.setenv("KBUNDLE_CACHE_SIZE", "lots")
    assert "KBUNDLE_CACHE_SIZE: 'lots' is not a size" in project.fails("build", status=2)


def test_a_cache_restored_elsewhere_with_new_times_still_hits(project, cold_cache, monkeypatch):
    sample.write(project).run("build")
    restored = shutil.copytree(cold_cache, cold_cache.with_name("new"), copy_function=shutil.copy)
    monkeypatch.setenv("KBUNDLE_CACHE", str(restored))
    assert project.json("build")["compiled"] == 0


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:40] + b"\xff" + data[41:]]
)
def test_a_damaged_entry_is_rebuilt(project, cold_cache, damage):
    sample.write(project).run("build", "-j1")
    for path in files(cold_cache):
        path.write_bytes(damage(path.read_bytes()))
        assert [project.json("build", "-j1")["compiled"] for _ in range(2)] == [5, 0]


def test_a_cache_that_cannot_be_written_only_slows_things_down(project, cold_cache):
    # A file in the folder's place refuses even root, which permission bits would not.
    cold_cache.write_text("")
    assert [sample.write(project).json("build", "-j1")["compiled"] for _ in range(2)] == [5, 5]


def test_eight_builds_share_one_cache_at_once(tmp_path, cold_cache):
    projects = [sample.write(Project(tmp_path / f"p{n}")) for n in range(7)]
    builds = [project.spawn("build", "-j1") for project in [*projects, projects[0]]]
    assert [(build.communicate()[1].count("error"), build.returncode) for build in builds] == [
        (0, 0)
    ] * 8
    assert len({(project / sample.BUILD).read_bytes() for project in projects}) == 1
    assert projects[0].json("build")["compiled"] == 0
