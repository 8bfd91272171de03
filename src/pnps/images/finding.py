"""Find the image files under a directory, ignoring hidden, system and non-image files."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pnps.errors import PnpsError
from pnps.images import remote
from pnps.images.files import AnyPath, open_file
from pnps.images.formats import SUFFIXES, identify_format
from pnps.images.limits import UnreadableImageError

_SYSTEM_NAME = re.compile(
    r"(?i)__macosx|__pycache__|@eadir|\$recycle\.bin|system volume information|lost\+found"
    r"|\.(git|hg|svn|dvc|idea|vscode|venv|appledouble|ipynb_checkpoints|.*cache|.*thumb.*|trash.*)"
)


def find_images(paths: Iterable[AnyPath]) -> Iterator[str]:
    """Yield each file in `paths`, and the images under each directory, sorted by name.

    Raises:
        PnpsError: A path does not exist, or a directory has no images. Nothing has been yielded.
    """
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    for name in names:
        if not exists(name):
            raise PnpsError(f"{name} does not exist. Check the path.")
        if is_directory(name) and not any(walk_images(name)):
            raise PnpsError(f"{name} contains no images. Pass a directory of image files.")
    return (file for x in names for file in (walk_images(x) if is_directory(x) else [x]))


def exists(path: str) -> bool:
    """Return whether `path` exists. A dangling symbolic link does."""
    if remote.is_uri(path):
        return remote.get_file_type(path) != "NotFound"
    return os.path.lexists(path)


def is_directory(path: AnyPath) -> bool:
    """Return whether `path` is a local or remote directory."""
    if remote.is_uri(name := os.fspath(path)):
        # The extension check saves one request per image.
        return not has_image_suffix(name) and remote.get_file_type(name) == "Directory"
    return Path(path).is_dir() if name else False


def walk_images(directory: str, *, skip: Iterable[str] = ()) -> Iterator[str]:
    """Yield the images under `directory`. Links are followed, but no directory is entered twice."""
    visited = {os.path.realpath(path) for path in skip}
    # A link to an ancestor is a cycle too, and would include other classes' images.
    visited |= {str(parent) for parent in Path(directory).resolve().parents}
    stack = [iter([(directory, True)])]
    while stack:
        path, has_entries = next(stack[-1], ("", False))
        if not path:
            stack.pop()
        elif not has_entries:
            if is_image(path):
                yield path
        elif (real_path := os.path.realpath(path)) not in visited:
            visited.add(real_path)
            stack.append(list_entries(path))


def list_entries(directory: str, *, include_hidden: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each entry's path and whether it is a directory, by name, without system entries."""

    def is_included(name: str) -> bool:
        return (include_hidden or not name.startswith(".")) and not _SYSTEM_NAME.fullmatch(name)

    if remote.is_uri(directory):
        entries = remote.list_directory(directory)
        yield from ((join_path(directory, name), x) for name, x in entries if is_included(name))
        return
    try:
        # Only names are kept in memory, because one directory may have a million entries.
        names = sorted(os.listdir(directory))  # noqa: PTH208
    except OSError as error:
        raise PnpsError(
            f"Cannot list {directory}: {error.strerror}. Check its permissions."
        ) from error
    for name in filter(is_included, names):
        yield (path := join_path(directory, name)), is_directory(path)


def join_path(directory: str, *names: str) -> str:
    """Append `names` to `directory`. `Path` would normalise the user's path, and break a URI."""
    if remote.is_uri(directory):
        return "/".join([directory.removesuffix("/"), *names])
    return os.path.join(directory, *names)  # noqa: PTH118


def has_image_suffix(path: str) -> bool:
    """Return whether `path` has the extension of an image format."""
    return "." in path and path.rpartition(".")[2].lower() in SUFFIXES


def is_image(path: str) -> bool:
    """Return whether `path` has an image's extension or signature, or could not be read."""
    if has_image_suffix(path):
        return True
    try:
        with open_file(path) as stream:
            return identify_format(stream) is not None
    except UnreadableImageError as error:
        # After an I/O error the file may be an image, and must get an error row. A pipe or an
        # oversized file raises with no cause.
        return error.__cause__ is not None
