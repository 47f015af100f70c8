"""What a compressed key-value cache costs a pretrained model, in perplexity and in speed."""

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.report import format_table
from benchmarks.runner import create_parser
from support.workloads import language, pretrained
from vcllm_comm.hf import CompressedCache

# The tokens of one call attend to each other uncompressed, so calls are kept short.
_TOKENS_PER_CALL = 32
_NEW_TOKENS = 32
_REPEAT_COUNT = 5


def compute_second_half_logits(
    model: PreTrainedModel, create_cache: Callable[[], Cache], tokens: torch.Tensor
) -> torch.Tensor:
    """In the second half of `tokens`, most of each token's context is compressed."""
    cache = create_cache()
    prompt, scored = tokens.chunk(2, dim=1)
    model(prompt, cache=cache, logits_to_keep=1)
    chunks = scored.split(_TOKENS_PER_CALL, dim=1)
    return torch.cat([model(chunk, cache=cache).logits for chunk in chunks], dim=1)


@torch.no_grad()
def measure_token_rates(
    model: PreTrainedModel, caches: list[Cache], window: torch.Tensor
) -> list[float]:
    """Return each cache's median tokens per second in `generate`, at the end of `window`."""
    prompt = window[None, : -_NEW_TOKENS - 1]
    for cache in caches:
        model(prompt[:, :-1], cache=cache, logits_to_keep=1)
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    seconds = []
    for cache in caches * _REPEAT_COUNT:
        cache_copy = copy.deepcopy(cache)
        started = time.perf_counter()
        model.generate(prompt, cache=cache_copy, do_sample=False, pad_token_id=0, **lengths)
        seconds.append(time.perf_counter() - started)
    return [_NEW_TOKENS / median(seconds[i :: len(caches)]) for i in range(len(caches))]


def main() -> None:
    parser = create_parser(__doc__, has_output=False)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="default: %(default)s")
    parser.add_argument("--bits", type=float, nargs="+", default=[3], help="default: 3")
    parser.add_argument("--context", type=int, default=1024, help="tokens; default: 1024")
    parser.add_argument("--windows", type=int, default=8, help="default: 8")
    arguments = parser.parse_args()
    model, tokens = pretrained.load_model_and_tokens(
        arguments.model, language.read_text(arguments.text)
    )
    windows = pretrained.sample_windows(tokens, arguments.context, arguments.windows)

    factories: dict[str, Callable[[], Cache]] = {"Uncompressed": DynamicCache}
    factories |= {f"bits={bits:g}": partial(CompressedCache, bits) for bits in arguments.bits}
    caches = [create_cache() for create_cache in factories.values()]
    token_rates = measure_token_rates(model, caches, windows[0])
    rows = []
    for label, cache, token_rate in zip(factories, caches, token_rates, strict=True):
        compute_logits = partial(compute_second_half_logits, model, factories[label])
        perplexity = pretrained.compute_perplexity(compute_logits, windows)
        ratio = ""
        if isinstance(cache, CompressedCache) and (memory := cache.memory())["compressed"]:
            ratio = f"{memory['as_fp16'] / memory['compressed']:.2f}x"
        rows.append([label, f"{perplexity:.2f}", ratio, f"{token_rate:.2f}"])
    print(format_table(["Cache", "Perplexity", "Less memory than fp16", "Tokens per second"], rows))


if __name__ == "__main__":
    main()
