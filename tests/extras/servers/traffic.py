"""Seeded random traffic, which shares nothing with a recipe's `traffic.py`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_OPTIONS = {
    "temperature": lambda r: r.choice([0, r.uniform(0.1, 1.5)]),
    "top_k": lambda r: r.randint(1, 100),
    "top_p": lambda r: r.uniform(0.3, 1),
    "min_p": lambda r: r.uniform(0, 0.2),
    "seed": lambda r: r.randrange(1 << 20),
    "presence_penalty": lambda r: r.uniform(-1, 1),
    "frequency_penalty": lambda r: r.uniform(-1, 1),
    "repetition_penalty": lambda r: r.uniform(1, 1.3),
    "logprobs": lambda r: r.randint(0, 12),
    "logit_bias": lambda r: {str(r.randrange(300, 900)): 2 for _ in range(r.randint(1, 5))},
    "stop": lambda r: ["never"],
}


def call(url, path, body=None):
    request = Request(url + path, body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=900) as response:
            return json.loads(response.read() or "null")
    except HTTPError as error:
        raise OSError(f"{body!s:.300}: HTTP {error.code}: {error.read()!r}") from None


def complete(url, **body):
    return call(url, "/v1/completions", {"ignore_eos": True, **body})


def send_random(url, count, seed):
    """In bursts of random size. Returns how many were answered in full."""
    draw, answered = random.Random(seed), 0
    while answered < count:
        burst = [_request(draw) for _ in range(min(int(2 ** draw.uniform(0, 6)), count - answered))]
        with ThreadPoolExecutor(len(burst)) as pool:
            for body, reply in zip(
                burst, pool.map(lambda b: complete(url, **b), burst), strict=True
            ):
                assert reply["usage"]["completion_tokens"] == body["max_tokens"], reply
                answered += 1
    return answered


def _request(draw):
    prompt = [draw.randrange(300, 900) for _ in range(int(2 ** draw.uniform(0, 11.5)))]
    options = {name: value(draw) for name, value in _OPTIONS.items() if draw.random() < 0.2}
    return {"model": "model", "prompt": prompt, "max_tokens": draw.randint(1, 6), **options}
