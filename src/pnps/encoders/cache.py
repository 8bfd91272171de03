"""A key-value store that processes share. Any failure in it is treated as a cache miss."""

import hashlib
import os
import shutil
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from pnps.errors import PnpsError
from pnps.storage import get_cache_directory

DEFAULT_LIMIT_GB = 20.0
_EVICTION_INTERVAL_BYTES = 256 << 20
_ROW_OVERHEAD_BYTES = 128
_SECONDS_PER_DAY = 86_400
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (
    key BLOB UNIQUE, kind TEXT, day INTEGER, size INTEGER, crc INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS eviction ON entries (kind != 'patches', day, size, kind);
"""

_lock = threading.RLock()
_open_caches: WeakSet[Cache] = WeakSet()


def compute_digest(*parts: str | bytes | memoryview) -> bytes:
    """Return a 20-byte hash of the sequence `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        hasher.update(memoryview(data).nbytes.to_bytes(8))
        hasher.update(data)
    return hasher.digest()[:20]


class Cache:
    """Stores bytes by kind and key. Patches are evicted first, then the least recently used."""

    _connection: sqlite3.Connection | None = None

    def __init__(self) -> None:
        self.path = get_cache_directory() / "entries.sqlite"
        self.limit = _read_size_limit()
        with suppress(OSError):  # Otherwise the cache could leave no space for the detector.
            self.limit = min(self.limit, _measure_available_bytes(self.path) // 2)
        self._bytes_since_eviction = _EVICTION_INTERVAL_BYTES

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def get(self, kind: str, key: bytes) -> bytes | None:
        """Return the value stored under `kind` and `key`, or None if it is missing or corrupt."""
        key, row = compute_digest(kind, key), None
        with self._use_database() as database:
            query = "SELECT value, crc, day FROM entries WHERE key = ?"
            row = database.execute(query, (key,)).fetchone()
            if row and row[2] != (today := int(time.time() // _SECONDS_PER_DAY)):
                database.execute("UPDATE entries SET day = ? WHERE key = ?", (today, key))
        if row and isinstance(row[0], bytes) and zlib.crc32(row[0], zlib.crc32(key)) == row[1]:
            return row[0]
        return None

    def put(self, kind: str, key: bytes, value: bytes) -> None:
        """Store `value` under `kind` and `key`."""
        key, size = compute_digest(kind, key), len(value) + _ROW_OVERHEAD_BYTES
        crc = zlib.crc32(value, zlib.crc32(key))
        with self._use_database() as database:
            database.execute(
                "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)",
                (key, kind, int(time.time() // _SECONDS_PER_DAY), size, crc, value),
            )
            self._bytes_since_eviction += size
            if self._bytes_since_eviction >= min(_EVICTION_INTERVAL_BYTES, self.limit / 20):
                self._bytes_since_eviction = 0
                self._evict_entries(database)

    def get_usage(self) -> dict[str, tuple[int, int]]:
        """Return the entry count and the size in bytes of each kind."""
        rows = []
        if self.path.exists():
            with self._use_database() as database:
                query = "SELECT kind, COUNT(*), TOTAL(size) FROM entries GROUP BY kind"
                rows = database.execute(query).fetchall()
        return {kind: (count, int(size)) for kind, count, size in rows}

    def clear(self) -> None:
        """Remove the database files. Deleting rows would fail on a full disk."""
        with _lock:
            self.close()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        """Close the connection. The next operation opens a new one."""
        with _lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _evict_entries(self, database: sqlite3.Connection) -> None:
        [(total_bytes,)] = database.execute("SELECT TOTAL(size) FROM entries")
        if total_bytes > self.limit:
            database.execute(
                """DELETE FROM entries WHERE rowid IN (SELECT id FROM (
                    SELECT rowid AS id, SUM(size) OVER (
                        ORDER BY kind != 'patches', day ROWS UNBOUNDED PRECEDING) - size AS freed
                    FROM entries) WHERE freed < ?)""",
                (total_bytes - 0.9 * self.limit,),
            )

    @contextmanager
    def _use_database(self) -> Iterator[sqlite3.Connection]:
        with _lock:
            self._connection = self._connection or self._open_database()
            try:
                yield self._connection
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                self._clear_if_corrupt(error)

    def _open_database(self) -> sqlite3.Connection:
        _open_caches.add(self)
        # SQLite ignores its busy timeout when two processes create the file simultaneously.
        for delay in (0, 0.02, 0.05, 0.1, 0.3):
            time.sleep(delay)
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                return _connect_database(self.path)
            except (sqlite3.DatabaseError, UnicodeDecodeError, OSError) as error:
                self._clear_if_corrupt(error)
        return _connect_database("")  # On a read-only or full disk, use a temporary database.

    def _clear_if_corrupt(self, error: Exception) -> None:
        """Remove a corrupt database. A full disk and a busy file are transient, and keep it."""
        # The generic code reports a missing table or column. Undecodable text has no code.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        is_transient = isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR
        if not (is_transient or isinstance(error, OSError)):
            with suppress(OSError):
                self.clear()


def _read_size_limit() -> int:
    text = os.environ.get("PNPS_CACHE_LIMIT_GB") or str(DEFAULT_LIMIT_GB)
    try:
        return int(float(text) * 1e9)
    except ValueError, OverflowError:
        raise PnpsError(f"PNPS_CACHE_LIMIT_GB is {text!r}. Set it to a number.") from None


def _measure_available_bytes(path: Path) -> int:
    free_bytes = shutil.disk_usage(next(filter(Path.exists, path.absolute().parents))).free
    return free_bytes + (path.stat().st_size if path.exists() else 0)


def _connect_database(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript(_SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection


def _close_before_fork() -> None:
    """Close every connection, because a child would inherit it without its file locks."""
    _lock.acquire()
    for cache in list(_open_caches):
        cache.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
    )
