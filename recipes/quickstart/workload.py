"""Your program. `kbundle ship` replays it to learn what to ship; on a GPU, run it as it is."""

from pathlib import Path

import numpy as np

import kbundle


def main() -> None:
    # During a replay this is served from all the candidates, so the file need not exist yet.
    kernels = kbundle.load(Path(__file__).with_name("quickstart.kbundle"))

    rows, cols = 64, 1000
    x = kbundle.to_device(np.full((rows, cols), 2.0, np.float32))
    y = kbundle.to_device(np.ones((rows, cols), np.float32))
    sums = kbundle.empty((rows,), "float32")

    # Only float32 arrays are passed, so no __half candidate ships.
    kernels["axpy"](3.0, x, y, y.size)
    kernels["row_sum"](y, sums, cols)

    # A dry run records launches and drops them: there is no result to read.
    if not kbundle.is_dry_run():
        print(f"Each row sums to {sums.to_numpy()[0]:g} (expected {7 * cols}).")


if __name__ == "__main__":
    main()
