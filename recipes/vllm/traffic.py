"""Sends an OpenAI-compatible server each kind of request that production will send.

A kernel ships only if the server's start or one of these requests launches it, so add what your
clients use. In a dry run the generated tokens are made up and never end a reply, so every request
needs a small `max_tokens`. Against a server of your own, run `python traffic.py URL`.
"""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

URL = sys.argv[1] if sys.argv[1:] else os.environ["KBUNDLE_URL"]
HEADERS = {"Content-Type": "application/json"}
if key := os.environ.get("SERVER_API_KEY"):
    HEADERS["Authorization"] = f"Bearer {key}"
LONGEST = 20_000  # A prompt of this many tokens is prefilled in chunks, if the model takes it.
# These turn off the sampling that a model's own generation config may ask for.
DEFAULTS = {"temperature": 0, "top_k": -1, "top_p": 1, "max_tokens": 4, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def call(path, body=None):
    data = json.dumps(body).encode() if body else None
    with build_opener(ProxyHandler({})).open(Request(URL + path, data, HEADERS)) as response:
        return response.read()


def tokens(count):
    """A new prompt, which shares no cached prefix with the others."""
    return [random.randrange(100, 1000) for _ in range(min(count, LIMIT - 16))]


def send(request):
    body = {"model": MODEL["id"], **DEFAULTS, **request}
    try:
        call("/v1/completions", body)
    except HTTPError as error:
        shown = {name: value for name, value in request.items() if name != "prompt"}
        problem = f"{shown} got HTTP {error.code}: {error.read().decode(errors='replace')}"
        # A grammar may reject a made-up token, but only after the kernel that masks it has run.
        if "response_format" not in request or error.code not in (400, 500):
            sys.exit(problem)
        print(f"Going on, since a grammar may reject made-up tokens: {problem}")


def together(*requests):
    """Send requests at once, so that the server batches them. A prompt has 24 tokens by default."""
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(send, [{"prompt": tokens(24), **request} for request in requests]))


random.seed(0)
MODEL = json.loads(call("/v1/models"))["data"][0]
LIMIT = MODEL.get("max_model_len") or 2048

# Prompt lengths. Kernels specialize on 1 and on multiples of 16.
for length in (1, 16, 37, 256, 1001, LONGEST):
    together({"prompt": tokens(length)})

# Batch sizes, and then prefills that join running decodes.
for size in (2, 7, 16, 33, 130):
    together({"prompt": [tokens(5 + index % 20) for index in range(size)]})
together({"max_tokens": 12}, {"prompt": tokens(3)}, {"prompt": tokens(600)})

# Batches that mix short and long prompts. Linear attention has other kernels for those.
for size in (3, 8, 24):
    together({"prompt": [tokens((150, 7, 64, 333)[index % 4]) for index in range(size)]})
together({"prompt": [tokens(1200), *(tokens(4) for _ in range(11))]})

# A cached prefix: the whole prompt again, and then with more after it.
prefix = tokens(320)
for prompt in (prefix, prefix, prefix[:-40] + tokens(21)):
    together({"prompt": prompt})

# Decoding options. Each goes alone, since a batch takes the path of its most demanding request.
# A server ignores the fields that only another has.
OPTIONS = [
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.8, "min_p": 0.05},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"temperature": 0.8, "n": 3},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"logit_bias": {"100": 5, "101": -5}},
    {"min_tokens": 2, "ignore_eos": False, "stop_token_ids": [102]},
    {"stop": ["the end"], "bad_words": ["bad", "very bad"]},
    *({"logprobs": count} for count in (0, 1, 3, 7, 15, 20)),  # Each power of two has a kernel.
    {"temperature": 0.8, "logprobs": 5},
    {"logprobs": 1, "echo": True},  # This asks for the prompt's logprobs too.
]
for options in OPTIONS:
    together(options)

# The same, mixed in one batch with greedy decoding, and all at once for many prompts.
together({"max_tokens": 12}, *OPTIONS)
everything = {name: value for options in OPTIONS for name, value in options.items()}
together({**everything, "n": 1, "prompt": [tokens(9) for _ in range(16)]})

# Structured output, alone and beside a free request.
form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
together({"response_format": form, "max_tokens": 1})
together({"response_format": form, "max_tokens": 2, "temperature": 0.8}, {"max_tokens": 12})

# This fails if any of the above left the server unable to generate.
together({"prompt": "Hello"})
