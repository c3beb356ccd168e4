"""CLIP training items: an image, texts, or an image with its captions."""

import hashlib
import random
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deixis_core.data.images import ImageBytes
from deixis_core.data.sampler import StorageBlocks
from deixis_core.data.shards import ImageCollection
from deixis_core.errors import UserError


class TextPair(NamedTuple):
    """The texts differ only for a translation, which the student embeds while the teacher embeds the original."""

    student_text: str
    teacher_text: str


class Item(NamedTuple):
    image: Path | ImageBytes | None
    texts: Sequence[TextPair]


class ListedItems:
    """Items held in memory. They are shuffled once, so that the first ones are an unbiased validation set."""

    chunk = 1

    def __init__(self, items: Sequence[Item]) -> None:
        self.items, self.blocks = random.Random(0).sample(items, len(items)), StorageBlocks.from_count(len(items))

    def __getitem__(self, index: int) -> Item:
        return self.items[index]

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        for image, texts in self.items:
            digest.update(ascii((image and image.name, *map(tuple, texts))).encode())
        return digest.hexdigest()[:16]


class ImageItems:
    """The images of a collection, with their captions if they come from shards that store them."""

    def __init__(self, images: ImageCollection, held_out: Container[Any], held_out_texts: Container[str]) -> None:
        self._images, self._held_out, self._held_out_texts = images, held_out, held_out_texts
        self.blocks, self.chunk, self.compute_digest = images.blocks, images.chunk_size, images.compute_name_digest

    def __getitem__(self, index: int) -> Item:
        if isinstance(image := self._images[index], ImageBytes) and image in self._held_out:
            raise UserError(f"{image.name} is in an evaluation set.")
        caption = " ".join(self._images.get_caption(index).split())
        is_usable = caption and caption.casefold() not in self._held_out_texts
        return Item(image, [TextPair(caption, caption)] if is_usable else [])


ItemSource = ListedItems | ImageItems


def generate_vocabulary_items(words: Sequence[str], captions: Sequence[str], count: int) -> ListedItems:
    """Generate `count` texts that cycle through `words`: each alone, or replacing a caption fragment's longest word.

    No class names or prompt templates are used, so zero-shot evaluation stays unbiased.
    """
    rng, texts = random.Random(0), []
    words = rng.sample(words, len(words))
    for index in range(count):
        fragment = rng.choice(captions).split() if captions and rng.random() < 0.5 else [""]
        start = rng.randrange(max(1, len(fragment) - 3))
        fragment = fragment[start : start + rng.randint(2, 5)]
        fragment[fragment.index(max(fragment, key=len))] = words[index % len(words)]
        texts.append(" ".join(fragment))
    return ListedItems([Item(None, [TextPair(text, text)]) for text in texts])
