"""What `ship` does about calls that its workload never made, and what it says that it saves."""

from tests.extras.capture.program import script

FILL = """
    import sys

    @triton.jit
    def fill(x, y, n, step, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK) * step, tl.load(y) + n)
"""


def test_only_the_arguments_that_varied_in_the_replay_may_vary_in_production(program):
    main = """
        for call in sys.argv[1:] or ["0,0,1,16", "4,0,32,16"]:
            first, second, n, step = map(int, call.split(","))
            fill[(1,)](Buffer(offset=first), Buffer(offset=second), n, step, 32)
    """
    report = program.capture({"main.py": script(FILL, main)}).json("ship")["prune"]
    assert report["candidates"] == 3
    assert len(program.served("4,0,7,16", "0,0,7,32", "8,0,1,48").launches) == 3
    assert "step=i32" in program.served("0,0,7,3", status=1).stderr
    assert "y=*fp32" in program.served("0,4,7,16", status=1).stderr


def test_a_constant_that_follows_a_size_is_named_with_the_values_to_add(program):
    main = """
        for n in (48, 208):
            fill[(1,)](Buffer(), Buffer(), n, 16, triton.next_power_of_2(n))
    """
    (note,) = program.capture({"main.py": script(FILL, main)}).json("ship")["prune"]["notes"]
    assert note.startswith("warning[constant-varies]: The constant BLOCK of main.fill took 2")
    assert note.endswith("sets BLOCK to each of 32, 128, 512 that can occur.")


def test_ship_ends_with_the_measured_time_from_a_warm_cache_too_and_with_what_remains(program):
    main = """
        @triton.jit
        def other(x):
            tl.store(x, 1)

        fill[(1,)](Buffer(), Buffer(), 3, 5, 32), fill[(1,)](Buffer(), Buffer(), 3, 5, 48 - 32)
        other[(1,)](Buffer())
    """
    program.capture({"main.py": script(FILL, main)}, table='skip = ["main.other"]')
    report = program.json("ship")
    (saving,) = report["prune"]["savings"]
    assert (saving["jit"], saving["compiles"], saving["untimed"]) == ("triton", 2, 0)
    assert saving["seconds"] > 0
    assert program.json("prune")["savings"] == [saving]
    *_, total, triton, remains = program.run("ship").stdout.splitlines()
    assert total.startswith("Saves")
    assert total.endswith("of compiling at each start of main on h100")
    assert triton.endswith("for 2 candidates")
    assert remains.endswith("compiles main.other. To ship that too, take it out of `skip`.")
