"""A captured kernel that production missed stays in every later bundle."""

from tests.extras.capture.program import script

MAIN = script("""
    import os

    @triton.jit
    def fill(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1)

    fill[(1,)](Buffer(), int(os.environ.get("BLOCK", 32)))
""")


def test_ship_follows_a_logged_call_through_an_edit_and_skips_it_once_it_cannot_compile(program):
    app, log = program.capture({"main.py": MAIN}), program / "misses.jsonl"
    app.json("ship")
    app.served(status=1, BLOCK="64", KBUNDLE_MISS_LOG=str(log))
    app.edit("kbundle.toml", "devices =", 'miss_logs = "misses.jsonl"\ndevices =')
    assert "misses.jsonl:1" in app.fails("check")
    app.edit("main.py", "BLOCK), 1)", "BLOCK), 2)")
    app.json("ship")
    assert app.served(BLOCK="64").launches == app.stock(BLOCK="64").launches
    app.edit("main.py", "tl.store(", "tl.static_assert(BLOCK < 64); tl.store(")
    (stale,) = (note for note in app.json("ship")["prune"]["notes"] if "[stale-miss]" in note)
    assert "misses.jsonl:1: main.fill does not compile for that call" in stale
