"""Size limits, checked before memory is allocated."""

from PIL import Image

from pnps.errors import PnpsError

MAX_PIXELS = 250_000_000  # The largest phone sensors have 200 million.
MAX_SIDE = 1_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_DECODED_BYTES = 2 << 30
MAX_TEXT_BYTES = 256 << 20  # A label file for all of ImageNet-1K is about 70 MB.
MAX_CLASSES = 25_000  # ImageNet-21K fits.
MAX_NAME_LENGTH = 1_000
PILLOW_DEFAULT_LIMIT = (1 << 30) // 12  # Pillow warns above it, and raises above twice it.


class UnreadableImageError(PnpsError):
    """One image cannot be used. The message gives the cause, without the path."""


def check_image_size(width: int, height: int) -> None:
    """Enforce `MAX_PIXELS`, or Pillow's limit if the calling program has lowered that."""
    pillow_limit = Image.MAX_IMAGE_PIXELS or MAX_PIXELS
    limit = 2 * pillow_limit if pillow_limit < PILLOW_DEFAULT_LIMIT else MAX_PIXELS
    if width < 1 or height < 1:
        raise UnreadableImageError(f"the image has no pixels: its size is {width} x {height}")
    if width * height > limit or max(width, height) > MAX_SIDE:
        raise UnreadableImageError(
            f"{width} x {height} is over the limit of {limit:,} pixels in total and "
            f"{MAX_SIDE:,} per side; downscale the image"
        )


def check_bytes(byte_count: int, limit: int | None = None) -> None:
    if byte_count > (limit := limit or MAX_IMAGE_BYTES):
        raise UnreadableImageError(f"{byte_count:,} bytes is over the limit of {limit >> 20:,} MiB")


def check_classes(class_count: int, source: object) -> None:
    if class_count > MAX_CLASSES:
        raise PnpsError(f"{source} is over the limit of {MAX_CLASSES:,} classes. Merge some.")


def check_name(name: str, source: object) -> None:
    if len(name) > MAX_NAME_LENGTH:
        cause = f"class name {name[:30]!r}... is over the limit of {MAX_NAME_LENGTH:,} characters"
        raise PnpsError(f"{source}: {cause}. Shorten it.")
