"""The deployed program. It imports neither cuTile nor the kernels' source."""

from pathlib import Path

import numpy as np

import kbundle


def main() -> None:
    kernels = kbundle.load(Path(__file__).with_name("cutile.kbundle"))

    # Each array's shape and strides go to the kernel with its address.
    x = kbundle.to_device(np.full(5000, 2.0, np.float32))
    y = kbundle.to_device(np.ones(5000, np.float32))
    kernels["axpy"](3.0, x, y)

    wide = kbundle.to_device(np.eye(64, 200, 1, np.float16))
    tall = kbundle.empty((200, 64), "float16")
    kernels["transpose"](wide, tall)

    if not kbundle.is_dry_run():
        print(f"Got {y.to_numpy()[0]:g} and {tall.to_numpy()[1, 0]:g} (expected 7 and 1).")


if __name__ == "__main__":
    main()
