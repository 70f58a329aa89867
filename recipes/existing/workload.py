"""Launches one kernel from each of the three files: transpose(softmax(relu(x)))."""

from pathlib import Path

import numpy as np

import kbundle


def main() -> None:
    kernels = kbundle.load(Path(__file__).with_name("existing.kbundle"))

    rows, cols = 48, 1000
    x = kbundle.to_device(np.random.default_rng(0).standard_normal((rows, cols), np.float32))
    y = kbundle.empty((rows, cols), "float32")
    columns = kbundle.empty((cols, rows), "float32")

    kernels["unary_relu_f32"](x, y, x.size, grid=64, block=256)
    kernels["softmax"](y, x, cols)
    kernels["transpose"](x, columns, rows, cols)

    if not kbundle.is_dry_run():
        print(f"The first column sums to {columns.to_numpy()[:, 0].sum():.3f} (expected 1).")


if __name__ == "__main__":
    main()
