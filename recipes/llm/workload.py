"""Prefill or decode through a stack of layers with random weights.

The default dimensions are those of a 70B Llama. A dry run allocates nothing, so it takes all 80
layers. A GPU takes one, about 2 GB, which makes the same calls and so tunes the same buckets.
`--model small` needs a few megabytes.
"""

import argparse
from pathlib import Path

import numpy as np
from layer import Config, Layer, Weights

import kbundle

MODELS = {
    "70b": Config(
        hidden=8192, intermediate=28672, heads=64, kv_heads=8, head_dim=128, max_context=8192
    ),
    "small": Config(
        hidden=256, intermediate=704, heads=8, kv_heads=2, head_dim=32, max_context=512
    ),
}


def random_array(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> kbundle.Array:
    if kbundle.is_dry_run():
        return kbundle.empty(shape, dtype)
    # Repeating a pool is far faster than drawing a billion numbers. Its length is prime, so that
    # neighbouring rows differ.
    pool = rng.standard_normal(65_537) * shape[-1] ** -0.5
    return kbundle.to_device(np.resize(pool.astype(dtype), shape))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=["prefill", "decode"])
    parser.add_argument("--model", choices=MODELS, default="70b")
    parser.add_argument("--dtype", choices=["float16", "float32"], default="float16")
    parser.add_argument("--layers", type=int, default=80 if kbundle.is_dry_run() else 1)
    parser.add_argument("--prompt", type=int, help="tokens (default: an eighth of the context)")
    parser.add_argument("--steps", type=int, default=4, help="tokens to decode")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    config, dtype = MODELS[options.model], options.dtype
    prompt = options.prompt or config.max_context // 8
    rng = np.random.default_rng(0)

    kernels = kbundle.load(Path(__file__).with_name("llm.kbundle"))
    shapes = config.weight_shapes()
    layers = []
    for _ in range(options.layers):
        weights = {name: random_array(shape, dtype, rng) for name, shape in shapes.items()}
        layers.append(Layer(kernels, config, Weights(**weights)))

    if options.phase == "prefill":
        x = random_array((prompt, config.hidden), dtype, rng)
        for layer in layers:
            layer(x, 0)
    else:
        # In place of a prefill, whose kernels belong to the other workload.
        for layer in layers:
            layer.keys = random_array(layer.keys.shape, dtype, rng)
            layer.values = random_array(layer.values.shape, dtype, rng)

        # The steps below see a few context lengths, and a server sees them all. The recipe's
        # choices change only at powers of two, so warming those ships whatever it will need.
        # A race needs real arguments, so on a GPU each length is also run.
        for exponent in range((config.max_context - 1).bit_length() + 1):
            context = min(2**exponent, config.max_context)
            layers[0].warm(tokens=1, context=context)
            if not kbundle.is_dry_run():
                layers[0](random_array((1, config.hidden), dtype, rng), context - 1)

        x = random_array((1, config.hidden), dtype, rng)
        for position in range(prompt, prompt + options.steps):
            for layer in layers:
                layer(x, position)

    if not kbundle.is_dry_run():
        rms = np.sqrt(np.mean(np.square(x.to_numpy(), dtype=np.float64)))
        print(f"{options.phase}: output of shape {x.shape}, root mean square {rms:.4g}")


if __name__ == "__main__":
    main()
