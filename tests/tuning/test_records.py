"""The tuning file. The times in simulated-v1.json are the double's scripted ones, not a GPU's."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.devices import BUILT_IN
from kbundle.model.errors import RecordError
from kbundle.tuning.records import Timing, read_results, update_results
from tests.tuning import stage

SAMPLE = Path(__file__).with_name("simulated-v1.json")


def result(device="h100", bucket=64, winner=3, **changes):
    profile = BUILT_IN[device]
    base = next(r for r in read_results(SAMPLE) if r.target.sm // 10 == profile.sm // 10)
    return replace(
        base, device=profile, bucket=(bucket,), winner=Timing({"V": winner}, 1), **changes
    )


def save(app, name, *results):
    update_results(app / name, app / "kbundle-out", lambda _: results)


def chosen(app, device, n):
    with kbundle.dry_run(device):
        x = kbundle.empty(n)
        return kbundle.jit(app.folder)["twice"].resolve(x, x, n).params["V"]


def test_file_of_version_1_opens_whole(tmp_path):
    results = read_results(SAMPLE)
    found = [(r.device.sm, r.bucket, r.winner.tune["V"], r.gain) for r in results]
    assert found == [(80, (64,), 2, 8), (90, (64,), 3, 4), (90, (1024,), 4, 2)]
    update_results(tmp_path / "again.json", tmp_path, lambda _: reversed(results))
    rewritten = SAMPLE.read_text().replace('"version": 1', '"version": 4')
    assert (tmp_path / "again.json").read_text() == rewritten


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "t.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert read_results(tmp_path / "t.json") == read_results(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 99', "upgrade kbundle"),
        ('"kbundle-tuning"', '"kbundle-trace"', '"format"'),
        ('"results": [', '"results": [\n<<<<<<< HEAD', "--merge"),
        ('"winner"', '"champion"', r"results\[0\].*lacks 'winner'"),
        ('"time_us": 10.0', '"time_us": NaN', "not a time"),
        ('"time_us": 10.0', '"time_us": "10"', "found '10'"),
        ("    1024", "    1024, 1", "does not match its tune_by"),
        ("    1024", "    NaN", "not a number"),
    ],
)
def test_damaged_file_is_an_error_that_names_it(tmp_path, old, new, cause):
    (path := tmp_path / "t.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(RecordError, match=rf"t\.json: .*{cause}"):
        read_results(path)


def test_respelt_number_names_the_same_bucket(app):
    save(app, "tuning.json", result(bucket=64.0), result(bucket=64, winner=2), result(bucket=64.5))
    assert app.winners() == [(64, 2), (64.5, 3)]


def test_concurrent_writers_lose_no_result(app):
    def add(new):
        update_results(app / "tuning.json", app / "kbundle-out", lambda old: [*old, new])

    threads = [threading.Thread(target=add, args=[result(bucket=2**n)]) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [bucket for bucket, _ in app.winners()] == [2**n for n in range(8)]


def test_merge_takes_the_union_and_the_last_file_wins(app):
    save(app, "tuning.json", result(), result(bucket=128))
    save(app, "a.json", result(), result("a100", winner=1), result(bucket=128, winner=2))
    save(app, "b.json", result("a100", winner=4))
    report = app.json("tune", "--merge", "a.json", "--merge", "b.json")
    assert app.winners() == [(64, 4), (64, 3), (128, 2)]
    assert len(report["results"]) == 2


def test_merge_does_not_bring_back_a_winner_that_the_recipe_lost(app):
    save(app, "tuning.json", result())
    save(app, "old.json", result(winner=9))
    assert "Left out twice(pow2(n)=64)" in app.run("tune", "--merge", "old.json").stdout
    assert app.winners() == [(64, 3)]


def test_merge_with_a_missing_file_changes_nothing(app):
    assert "gone.json" in app.fails("tune", "--merge", SAMPLE, "--merge", "gone.json")
    assert not (app / "tuning.json").exists()


def test_clean_drops_only_what_the_recipe_cannot_use(app):
    unusable = result(bucket=1, winner=9), result(kernel="old"), result(tune_by=("n",))
    save(app, "tuning.json", result("a100"), *unusable)
    assert "3 dropped" in app.run("tune", "--clean").stdout
    assert read_results(app / "tuning.json") == [result("a100")]


def test_clean_without_a_file_writes_none(app):
    assert app.json("tune", "--clean")["removed"] == 0
    assert not (app / "tuning.json").exists()


def test_jit_refuses_a_winner_that_the_recipe_lacks(app):
    save(app, "tuning.json", result(winner=9))
    with pytest.raises(RecordError, match=r"twice\(V=9\)"):
        kbundle.jit(app.folder)


@pytest.mark.parametrize(
    ("device", "winner"), [("h100", 3), ("h100-pcie", 4), ("h200", 3), ("a100", 1)]
)
def test_winners_go_by_device_name_then_by_target(app, device, winner):
    app.add_target("sm_80")
    save(app, "tuning.json", result("h100", winner=3), result("h100-pcie", winner=4))
    assert chosen(app, device, 64) == winner


@pytest.mark.parametrize(("n", "winner"), [(1, 2), (128, 2), (256, 3), (1024, 3), (10**6, 4)])
def test_untuned_bucket_takes_the_nearest_winner_and_a_tie_the_larger(app, n, winner):
    results = [result(bucket=b, winner=w) for b, w in [(64, 2), (1024, 3), (8192, 4)]]
    save(app, "tuning.json", *results)
    assert chosen(app, "h100", n) == winner


def test_nearest_winner_that_cannot_take_the_call_is_passed_over(app):
    app.edit("kbundle.toml", "grid = ", 'where = ["n % V == 0"]\ngrid = ')
    save(app, "tuning.json", result(bucket=64, winner=4), result(bucket=4096, winner=2))
    assert [chosen(app, "h100", n) for n in (60, 62, 63)] == [4, 2, 1]


def test_nearness_sums_log_ratios_over_every_value_of_the_bucket(app):
    app.edit("kbundle.toml", '["pow2(n)"]', '["n", "2 * n"]')
    buckets = {(64, 1024): 2, (128, 256): 3, (64, 0): 4}
    results = [
        replace(result(winner=w), tune_by=("n", "2 * n"), bucket=b) for b, w in buckets.items()
    ]
    save(app, "tuning.json", *results)
    assert chosen(app, "h100", 64) == 3


def test_winner_that_reads_a_table_is_stale_unless_its_result_has_an_identity(app):
    """Pruning moves the table, and the build's machine code says nothing of the table's values."""
    table = "template <int V> __constant__ float table[4] = {V};\n"
    source = stage.SOURCE.replace("2 * x[i + v]", "table<V>[n] * x[i + v]")
    app.write({"kernels.cu": table + source})
    build = Bundle(app / app.json("build", "-j", 1)["bundle"])
    (raced,) = (v.function for v in build.variants("twice") if v.candidate.params["V"] == 3)
    save(app, "tuning.json", result(code=raced.code, identity=raced.identity))
    app.run("ship", "--require-tuned")
    save(app, "tuning.json", result(code=raced.code))
    assert "1 stale" in app.fails("prune", "--require-tuned")
