"""Convert 8-bit images of any mode and ICC profile to opaque sRGB."""

import io
from functools import lru_cache

from PIL import Image, ImageCms, ImageStat

_MIN_WHITE_LEVEL, _MIN_WHITE_FRACTION = 240, 0.9


def normalise_mode(image: Image.Image) -> Image.Image:
    """Convert to L, LA, RGB, RGBA or CMYK, the modes in which pixels can be averaged."""
    if image.mode == "CMYK":
        return image
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    # Many BMP writers leave the alpha byte zero in an opaque image.
    is_alpha_unused = (image.format, image.mode) == ("BMP", "RGBA") and not image.getbbox()
    if image.has_transparency_data and not is_alpha_unused:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a new opaque RGB image from the result of `normalise_mode`."""
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    image = image if alpha is None else image.convert(image.mode[:-1])
    transform = _build_transform(profile, image.mode) if isinstance(profile, bytes) else None
    image = transform.apply(image) if transform else image.convert("RGB")
    if alpha is not None and alpha.getextrema() != (255, 255):
        foreground, image = image, Image.new("RGB", image.size, _select_background(image, alpha))
        image.paste(foreground, mask=alpha)
    image.info = {}  # Decoding the result must not apply the profile and orientation again.
    return image


def _select_background(image: Image.Image, alpha: Image.Image) -> str:
    """Return white, or black if the visible pixels are white and would vanish on it."""
    histogram = image.convert("L").histogram(alpha)
    white_fraction = sum(histogram[_MIN_WHITE_LEVEL:]) / max(1, sum(histogram))
    # The comparison with the mean opacity excludes a white page with transparent corners.
    is_white = white_fraction > _MIN_WHITE_FRACTION
    return "black" if is_white and white_fraction > ImageStat.Stat(alpha).mean[0] / 255 else "white"


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is corrupt or does not match `mode`, as viewers ignore it."""
    # Without its one-pixel cache, a transform is stateless and thread-safe.
    srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
