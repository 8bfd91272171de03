"""Find files and labels; decode to upright RGB."""

from pnps.images.decoding import ImageSource, decode_image
from pnps.images.files import read_bytes, read_text
from pnps.images.finding import find_images, is_directory
from pnps.images.labels import LabelledImages, collect_images, load_labelled_images
from pnps.images.limits import MAX_CLASSES, MAX_IMAGE_BYTES, MAX_PIXELS, UnreadableImageError
from pnps.images.memory import iterate_images
from pnps.images.names import read_class_names
from pnps.images.photographs import get_sample_photographs
from pnps.images.pixels import resize_to_array
from pnps.images.ranges import infer_pixel_ranges
from pnps.images.records import find_class_index, get_label_key
from pnps.images.samples import PixelRanges

__all__ = [
    "MAX_CLASSES",
    "MAX_IMAGE_BYTES",
    "MAX_PIXELS",
    "ImageSource",
    "LabelledImages",
    "PixelRanges",
    "UnreadableImageError",
    "collect_images",
    "decode_image",
    "find_class_index",
    "find_images",
    "get_label_key",
    "get_sample_photographs",
    "infer_pixel_ranges",
    "is_directory",
    "iterate_images",
    "load_labelled_images",
    "read_bytes",
    "read_class_names",
    "read_text",
    "resize_to_array",
]
