"""`pnps cache`."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Option

from pnps.cli.terminal import create_table, create_text, print_result

# Only names that pnps generates, because PNPS_CACHE may be a directory with other content.
_KEY = "[0-9a-f]" * 40
_PATTERNS_BY_SUBDIRECTORY = {
    "engines": [f"vision-{_KEY}.safetensors", f"text-{_KEY}.safetensors", f"backbone-{_KEY}"],
    "llm": ["[0-9a-f]" * 64 + ".txt"],
    "unpacked": [_KEY],
}


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete all but the LLM replies.")] = False,
    clear_llm: Annotated[bool, Option("--clear-llm", help="Delete the LLM replies.")] = False,
) -> None:
    """Show the contents of the cache, or clear it. Detectors do not depend on it."""
    from pnps.encoders import Cache
    from pnps.storage import get_cache_directory, remove_stale_files

    database, root = Cache(), get_cache_directory()
    usage, deleted_bytes = database.get_usage(), 0
    if clear:
        database.clear()
        usage, deleted_bytes = {}, sum(size for _, size in usage.values())
    for kind, patterns in _PATTERNS_BY_SUBDIRECTORY.items():
        paths = [path for pattern in patterns for path in (root / kind).glob(pattern)]
        files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
        size = sum(file.stat().st_size for file in files)
        if clear_llm if kind == "llm" else clear:
            deleted_bytes += size
            remove_stale_files(root / kind)
            for path in paths:
                (shutil.rmtree if path.is_dir(follow_symlinks=False) else Path.unlink)(path)
        elif paths:
            usage[kind] = len(paths), size
    if clear or clear_llm:
        note = " LLM replies are kept: --clear-llm deletes them." if "llm" in usage else ""
        print_result(f"Cleared {_format_size(deleted_bytes)} from {root}.{note}")
        return
    table = create_table("kind", "entries", "size")
    for kind, (count, size) in usage.items():
        table.add_row(create_text(kind), f"{count:,}", _format_size(size))
    if usage:
        print_result(table)
        print_result()
    print_result(f"{_format_size(sum(size for _, size in usage.values()))} in {root}.", "bold")
    print_result(f"Embeddings and results are limited to {_format_size(database.limit)}.")


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
