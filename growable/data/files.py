"""Finds users' files, and decodes text files: decompressed, without a BOM, and with normalized line endings."""

import bz2
import codecs
import contextlib
import glob
import gzip
import hashlib
import io
import lzma
import mimetypes
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from compression import zstd
from pathlib import Path
from typing import Any

from growable import limits
from growable.errors import Refused
from growable.serialization import expand_user

CHUNK_BYTES = 1 << 22
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
BINARY_MIME_PREFIXES = ("image/", "audio/", "video/", "font/", "application/pdf", "application/zip")
WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def find_files(patterns: Sequence[str], base: Path, excluded_paths: Sequence[Path] = ()) -> list[Path]:
    """Return each file that `patterns` match, once. Directories and globs skip hidden files and `excluded_paths`."""
    paths: list[Path] = []
    skipped = [path.resolve() for path in excluded_paths]
    for pattern in patterns:
        path = (base / expand_user(pattern)).resolve()
        if path.is_file():
            paths.append(path)
            continue
        root, relative_pattern = (path, "**") if path.is_dir() else (base.resolve(), str(expand_user(pattern)))
        names = glob.glob(relative_pattern, root_dir=root, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute patterns)
        matches = sorted((root / name).resolve() for name in names)
        matches = [match for match in matches if match.is_file() and not any(map(match.is_relative_to, skipped))]
        if not matches:
            raise Refused(f"{path}: {'the directory contains no files' if path.is_dir() else 'no such file'}.")
        paths += matches
    return list(dict.fromkeys(paths))


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def is_table(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a table."""
    return strip_compression_suffix(path).suffix.lower() in TABLE_SUFFIXES


def has_columns(path: Path) -> bool:
    return strip_compression_suffix(path).suffix.lower() in (*TABLE_SUFFIXES, *JSON_LINES_SUFFIXES)


def is_text(path: Path, encoding: str) -> bool:
    """Return False for a binary file. Text in another encoding counts as text, so that reading it reports the cause."""
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            head = file.read(1 << 16)
        return head.startswith(WIDE_BOMS) or "\0" not in codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return b"\0" not in head and not (mimetypes.guess_type(path.name)[0] or "").startswith(BINARY_MIME_PREFIXES)
    except READ_ERRORS:
        return True


def are_tables(patterns: Sequence[str], base: Path) -> bool:
    try:
        return any(map(is_table, map(Path, patterns))) or all(map(is_table, find_files(patterns, base)))
    except Refused, OSError, ValueError:
        return False


def compute_file_signature(paths: Sequence[Path], *settings: object) -> str:
    """Return a hash of the files' names, sizes and modification times, and of `settings`."""
    file_stats = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((file_stats, *settings)).encode("utf-8", "surrogatepass")).hexdigest()[:16]


def read_byte(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(1)


def read_blocks(path: Path, end: int | None = None) -> Generator[bytes]:
    """Yield the decompressed content, then an empty block. `end` limits the bytes read from an uncompressed file."""
    with path.open("rb") as raw:
        if (open_compressed := DECOMPRESSORS.get(path.suffix.lower())) is None:
            while block := raw.read(CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - raw.tell())):
                yield block
        else:
            with open_compressed(raw, "rb") as file:
                byte_count = 0
                while block := file.read(CHUNK_BYTES):
                    byte_count += len(block)
                    if byte_count > max(limits.MAX_UNCHECKED_BYTES, limits.MAX_COMPRESSION_RATIO * raw.tell()):
                        raise Refused(
                            f"{path}: the file expands to over {limits.MAX_UNCHECKED_BYTES >> 20} MiB at "
                            f"more than {limits.MAX_COMPRESSION_RATIO} times its compressed size, the limit. "
                            "If that is intended, decompress it first."
                        )
                    yield block
    yield b""


def read_text_chunks(path: Path, encoding: str, end: int | None = None) -> Iterator[str]:
    """Yield the decoded text up to the byte offset `end`, or raise `Refused` with the location of invalid data."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    is_wide_encoding = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    line_number = 1
    last_character = ""
    try:
        with contextlib.closing(read_blocks(path, end)) as blocks:
            byte_count = 0
            for block in blocks:
                if not byte_count and block.startswith(WIDE_BOMS) and not is_wide_encoding:
                    bom_encoding = (
                        "utf-32" if block.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else "utf-16"
                    )
                    raise Refused(
                        f"{path}:1: the file is {bom_encoding.upper()} text, not {encoding}. "
                        f"Set `data.encoding`, or `--encoding`, to {bom_encoding}."
                    )
                byte_count += len(block)
                text = decoder.decode(block, final=not block)
                text = text if last_character else text.removeprefix("\ufeff")
                if "\0" in text:
                    line_number += text.count("\n", 0, text.index("\0"))
                    raise Refused(
                        f"{path}:{line_number}: a NUL byte, so this is a binary file, or text whose "
                        f"`encoding` is not {encoding}."
                    )
                line_number += text.count("\n")
                last_character = text[-1:] or last_character
                yield text
    except UnicodeDecodeError as error:
        line_number += error.object.count(b"\n", 0, error.start)
        offset = byte_count - len(error.object) + error.start
        raise Refused(
            f"{path}:{line_number}: byte 0x{error.object[error.start]:02x} at offset {offset} is not {encoding} text. "
            "If this is not a binary file, set `data.encoding`, or `--encoding`, to the encoding that it was saved in."
        ) from None
    except UnicodeError as error:
        raise Refused(f"{path}:1: {error}. Check `data.encoding`.") from None
    except READ_ERRORS as error:
        raise Refused(f"{path}: {getattr(error, 'strerror', None) or error}.") from None
