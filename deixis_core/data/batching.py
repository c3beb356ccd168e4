"""Batching by token count."""

from collections.abc import Callable, Iterable, Iterator

INFERENCE_TOKENS = 4096


def batch_by_tokens[T](
    items: Iterable[T], count_tokens: Callable[[T], int], budget: int = INFERENCE_TOKENS
) -> Iterator[list[T]]:
    """Yield consecutive items in batches of at most `budget` tokens. A larger item is a batch of its own."""
    batch: list[T] = []
    token_count = 0
    for item in items:
        if batch and token_count + count_tokens(item) > budget:
            yield batch
            batch, token_count = [], 0
        batch.append(item)
        token_count += count_tokens(item)
    if batch:
        yield batch
