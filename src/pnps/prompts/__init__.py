"""Phase 1: super-classes, visual features, and the positive and negative prompts."""

from pnps.prompts.attributes import build_attribute_prompts
from pnps.prompts.bank import Prompts
from pnps.prompts.describing import describe_classes
from pnps.prompts.descriptions import ClassDescription, Descriptions
from pnps.prompts.encoding import EncodeTexts, encode_prompts
from pnps.prompts.file import read_descriptions, write_descriptions
from pnps.prompts.llm.providers import check_llm
from pnps.prompts.names import clean_name, is_placeholder_name, normalize_name
from pnps.prompts.settings import PromptSettings
from pnps.prompts.templates import (
    build_negative_prompt,
    build_plain_prompt,
    build_plain_prompts,
    build_positive_prompts,
)

__all__ = [
    "ClassDescription",
    "Descriptions",
    "EncodeTexts",
    "PromptSettings",
    "Prompts",
    "build_attribute_prompts",
    "build_negative_prompt",
    "build_plain_prompt",
    "build_plain_prompts",
    "build_positive_prompts",
    "check_llm",
    "clean_name",
    "describe_classes",
    "encode_prompts",
    "is_placeholder_name",
    "normalize_name",
    "read_descriptions",
    "write_descriptions",
]
