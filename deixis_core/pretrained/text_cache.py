"""A persistent, size-limited cache of a frozen text tower's outputs."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from deixis_core.pretrained.text import TextTokenizer, TextTower
from deixis_core.serialization.checksums import compute_cache_key
from deixis_core.serialization.files import get_cache_directory

DEFAULT_MAX_BYTES = 2**31
_LOCK_TIMEOUT_SECONDS = 1
_FINGERPRINT_VALUES_PER_TENSOR = 16
_USED_BYTES_QUERY = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class TextFeatureCache:
    """Maps texts to tuples of tensors, in one SQLite file that all towers and processes share.

    The oldest entries are evicted once the file's content exceeds `max_bytes`. The cache never raises: an entry that
    is corrupt, locked or unwritable is a miss. Texts are stored only as hashes.

    Args:
        tower: The frozen tower. Its config and a sample of each of its tensors are part of every key.
        tokenizer: Its tokenizer, which is also part of every key.
        variant: Plain values for anything else that the features depend on, such as the compute dtype.
        max_bytes: The size limit.
    """

    def __init__(
        self, tower: TextTower, tokenizer: TextTokenizer, variant: object = (), max_bytes: int = DEFAULT_MAX_BYTES
    ) -> None:
        tensors = (tensor.flatten() for tensor in tower.state_dict().values())
        samples = torch.cat(
            [tensor[:: len(tensor) // _FINGERPRINT_VALUES_PER_TENSOR | 1].float() for tensor in tensors]
        )
        self._tower_key = compute_cache_key((tower.config.model_dump(), samples.tolist(), tokenizer.checksum, variant))
        self._path, self._max_bytes = get_cache_directory() / "text-features-v1" / "features.sqlite", max_bytes

    def load_features(self, texts: Iterable[str]) -> dict[str, tuple[Tensor, ...]]:
        """Return the CPU tensors of those `texts` that are cached."""
        features = {}
        with self._suppress_errors(), self._open_transaction() as connection:
            for text in texts:
                key = self._compute_key(text)
                row = connection.execute("SELECT checksum, content FROM features WHERE key = ?", [key]).fetchone()
                if row and isinstance(row[1], bytes) and row[0] == xxhash.xxh3_64_digest(key.encode() + row[1]):
                    tensors = safetensors.torch.load(row[1])
                    features[text] = tuple(tensors[str(index)] for index in range(len(tensors)))
        return features

    def save_features(self, features: Mapping[str, Sequence[Tensor]]) -> None:
        """Store each text's tensors, in one transaction."""
        with self._suppress_errors(), self._open_transaction() as connection:
            for text, tensors in features.items():
                key = self._compute_key(text)
                copies = {str(index): tensor.to("cpu", copy=True).contiguous() for index, tensor in enumerate(tensors)}
                content = safetensors.torch.save(copies)
                row = key, xxhash.xxh3_64_digest(key.encode() + content), content
                connection.execute("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", row)
                self._remove_oldest_entries(connection)

    def _compute_key(self, text: str) -> str:
        return compute_cache_key((self._tower_key, text))

    def _remove_oldest_entries(self, connection: sqlite3.Connection) -> None:
        while connection.execute(_USED_BYTES_QUERY).fetchone()[0] > self._max_bytes:
            if not connection.execute("DELETE FROM features WHERE rowid = (SELECT min(rowid) FROM features)").rowcount:
                return

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a connection for one transaction, since connections cannot be shared between threads or forks."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
            # Entries have checksums, so a crash that corrupts the file loses only cached results.
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, checksum BLOB, content BLOB)"
            )
            yield connection

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError):
            pass
        except sqlite3.DatabaseError:
            # The file is corrupt.
            with suppress(OSError):
                self._path.unlink()
