"""A failed workload's error has what may have caused it, and its files are as they were."""

MAIN = """
    import torch
    from safetensors.torch import load_file, save_file

    weights = torch.load("ckpt.pt", map_location="cuda") * torch.empty(4, device="cuda")
    save_file({"weights": weights}, "model.safetensors")
    assert load_file("model.safetensors")["weights"].tolist() == [0] * 4
    torch.save(weights, "ckpt.pt")
    count = int(torch.empty((), device="cuda").item())
    [*range(count)][0]
"""


def test_it_lists_the_lines_that_read_zeros_and_no_checkpoint_is_touched(program):
    import torch

    torch.save(torch.ones(4), program / "ckpt.pt")
    files = {"ckpt.pt": (program / "ckpt.pt").read_bytes(), "model.safetensors": b"trained"}
    error = program.capture({"main.py": MAIN, **files}, workload='readback = "zeros"').fails("ship")
    assert "IndexError" in error
    zeros = error.partition("read made-up values as zeros: ")[2]
    assert ("main.py:7" in zeros, "main.py:8" in zeros) == (True, True)
    assert {name: (program / name).read_bytes() for name in files} == files
