"""The deployed program. It imports neither Triton nor the kernels' source."""

from pathlib import Path

import numpy as np

import kbundle


def main() -> None:
    kernels = kbundle.load(Path(__file__).with_name("triton.kbundle"))

    m, n, k = 100, 512, 256
    a = kbundle.to_device(np.full((m, k), 0.125, np.float16))
    b = kbundle.to_device(np.full((k, n), 0.125, np.float16))
    scores = kbundle.empty((m, n), "float16")
    weights = kbundle.empty((m, n), "float16")

    # A call passes the function's arguments less its constexprs.
    kernels["matmul"].specialize(ACTIVATION="silu")(a, b, scores, m, n, k)
    kernels["softmax"](scores, weights, n)

    if not kbundle.is_dry_run():
        print(f"Each weight is {weights.to_numpy()[0, 0]:.5f} (expected {1 / n:.5f}).")


if __name__ == "__main__":
    main()
