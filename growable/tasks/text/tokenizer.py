"""Characters as token ids, and long texts as 16-bit ids in a file. A token's id is its index in the vocabulary."""

import copy
import hashlib
import shutil
import threading
import zlib
from functools import lru_cache
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from growable import limits
from growable.errors import Refused

TokenIds = NDArray[np.int32]

END_OF_LINE = "\n"  # always token 0; in `lines` mode it ends one item and starts the next
UNKNOWN_ID = -1
READ_SPAN = 1 << 22  # characters read from a `TokenFile` at a time


def to_code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def extend_vocabulary(vocabulary: str, text: str) -> str:
    """Append the new characters of `text` to `vocabulary`, so that existing ids stay valid."""
    return vocabulary + "".join(sorted(set(text) - set(vocabulary)))


@lru_cache(maxsize=2)
def _build_id_table(vocabulary: str) -> TokenIds:
    code_points = to_code_points(vocabulary)
    table = np.full(int(code_points.max()) + 2, UNKNOWN_ID, np.int32)
    table[code_points] = np.arange(len(code_points))
    return table


def encode_text(vocabulary: str, text: str) -> TokenIds:
    """Return the id of each character, or `UNKNOWN_ID` if it is not in `vocabulary`."""
    return _build_id_table(vocabulary).take(to_code_points(text), mode="clip")


def decode_ids(vocabulary: str, ids: NDArray[np.integer]) -> str:
    return to_code_points(vocabulary)[ids].tobytes().decode("utf-32-le", "surrogatepass")


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]


class _SharedFile:
    """A file that several threads read and write. It is closed when the last `TokenFile` that uses it is freed."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.lock = threading.Lock()

    def __del__(self) -> None:
        self.file.close()


class TokenFile:
    """A text stored as 16-bit indices into `alphabet`, which grows as text is appended."""

    def __init__(self, file: BinaryIO, alphabet: str = END_OF_LINE, length: int = 0) -> None:
        self._shared = _SharedFile(file)
        self.alphabet = alphabet
        self.length = length

    def __len__(self) -> int:
        return self.length

    @property
    def file(self) -> BinaryIO:
        return self._shared.file

    def fork(self) -> TokenFile:
        """Return a view of the same file. Appending to the view leaves this instance's text unchanged."""
        return copy.copy(self)

    def move_to(self, file: BinaryIO) -> None:
        self.file.seek(0)
        shutil.copyfileobj(self.file, file)
        self._shared = _SharedFile(file)

    def append(self, text: str) -> None:
        ids = encode_text(self.alphabet, text)
        if (ids == UNKNOWN_ID).any():
            new_code_points = np.flatnonzero(np.bincount(to_code_points(text)[ids == UNKNOWN_ID]))
            self.alphabet = extend_vocabulary(self.alphabet, "".join(map(chr, new_code_points)))
            if len(self.alphabet) > limits.MAX_SYMBOLS:
                raise Refused(f"The text has more than {limits.MAX_SYMBOLS:,} distinct characters, the limit.")
            ids = encode_text(self.alphabet, text)
        self.write(self.length, ids.astype("<u2"))
        self.length += len(ids)

    def write(self, start: int, ids: NDArray[np.uint16]) -> None:
        with self._shared.lock:
            self.file.seek(2 * start)
            self.file.write(ids.tobytes())

    def read(self, start: int, count: int) -> NDArray[np.uint16]:
        with self._shared.lock:
            self.file.seek(2 * start)
            return np.frombuffer(self.file.read(2 * max(0, min(count, self.length - start))), "<u2")

    def read_wrapped(self, start: int, count: int) -> NDArray[np.uint16]:
        """Like `read`, but wrap around to the start at the end of the text."""
        ids = self.read(start % self.length, count)
        return ids if len(ids) == count else np.append(ids, np.resize(self.read(0, count), count - len(ids)))

    def read_text(self, start: int, count: int) -> str:
        return decode_ids(self.alphabet, self.read(start, count))

    def compute_checksum(self) -> str:
        checksum = zlib.crc32(hash_text(self.alphabet).encode())
        for start in range(0, self.length, READ_SPAN):
            checksum = zlib.crc32(self.read(start, READ_SPAN).data, checksum)
        return f"{self.length}-{checksum:08x}"

    def remove_pieces(self, is_removed: NDArray[np.bool_], piece_length: int) -> None:
        """Compact the file in place. `is_removed` has one entry per `piece_length` characters."""
        length = 0
        span = piece_length << 16
        for start in range(0, self.length, span):
            ids = self.read(start, span)
            ids = ids[
                ~is_removed[start // piece_length : (start + span) // piece_length].repeat(piece_length)[: len(ids)]
            ]
            self.write(length, ids)
            length += len(ids)
        self.length = length
