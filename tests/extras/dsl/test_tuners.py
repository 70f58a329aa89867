"""quack's autotuner and TileLang's, untuned and tuned. The double's clock plants the winners."""

from tests.extras.dsl.conftest import PROGRAMS

TUNERS = PROGRAMS / "tuners.py"


def test_every_rival_of_every_call_ships_until_tune_finds_the_winners(app):
    report = app.of(TUNERS).json("ship", "--require-tuned", status=1)["prune"]
    assert {each["kernel"] for each in report["untuned"]} == {"main.tuned_fill", "main.double"}
    assert app.json("prune")["candidates"] == 3 * 2 + 3
    raced = app.served()
    assert not raced.compiled
    assert len({launch.code for launch in raced.launches if "_kernel" in launch.name}) == 3

    app.edit("main.py", "* 2\n", "* 3\n")
    assert "KernelMissingError" in app.served(status=1).printed
    app.edit("main.py", "* 3\n", "* 2\n")

    app.on_machine("kbundle", "tune", strict=True, CLOCK="on")
    report = app.json("ship", "--require-tuned")["prune"]
    assert (report["candidates"], report["stale"]) == (2 + 1, [])
    served = app.served()
    assert "chose 64 64" in served.printed
    assert len([launch for launch in served.launches if "fill_each" in launch.name]) == 2
