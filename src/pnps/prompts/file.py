"""Read and write the descriptions file, which is hand-edited YAML."""

import difflib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from pnps.errors import PnpsError
from pnps.images import read_text
from pnps.prompts.descriptions import ClassDescription, Descriptions
from pnps.storage import open_atomically

FORMAT = 1

_LINE_PREFIX = re.compile(r"^\s*(?:-\s)?(?:\w+:\s)?")
_EXAMPLE_HINT = "`pnps describe` writes an example."
_HEADER = """\
# Class descriptions for `pnps fit --descriptions`. Only `name` is required: pnps fills the rest.
#   name      the class, spelt as in your data
#   words     completes "a photo of a ..."
#   group     the super-class, whose classes are contrasted with each other
#   features  each completes "which has ..." and "which has no ..."
"""


class _NodeError(Exception):
    def __init__(self, node: Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


class _Loader(yaml.BaseLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # With aliases, a small file can expand enormously.
            raise _NodeError(self.peek_event(), "`*` starts a YAML alias. Write the text in full.")
        return super().compose_node(parent, index)


def format_descriptions(descriptions: Descriptions) -> bytes:
    """Return the file's content, with a blank line between classes."""

    def dump_yaml(value: object) -> str:
        text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=math.inf)
        # PyYAML reads an unescaped U+0085 back as a space.
        return yaml.safe_dump(value, sort_keys=False, width=math.inf) if "\x85" in text else text

    data = descriptions.model_dump(mode="json")
    return (
        f"{_HEADER}{dump_yaml({'format': FORMAT, 'source': data['source']})}\n"
        f"classes:\n{'\n'.join(dump_yaml([entry]) for entry in data['classes'])}\n"
        f"# Unknown classes that resemble yours.\n{dump_yaml({'lookalikes': data['lookalikes']})}"
    ).encode()


def write_descriptions(descriptions: Descriptions, path: str | Path) -> None:
    """Save `descriptions` to `path` atomically, or raise `PnpsError`."""
    try:
        with open_atomically(Path(path)) as file:
            file.write(format_descriptions(descriptions))
    except OSError as error:
        raise PnpsError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def read_descriptions(path: str | Path) -> Descriptions:
    """Read `path`, leaving omitted fields empty, or raise `PnpsError` with the invalid line."""
    # PyYAML rejects two invisible characters: a trailing tab, and a no-break space in the syntax.
    lines = (line.rstrip(" \t") for line in read_text(path).split("\n"))
    text = "\n".join(_LINE_PREFIX.sub(lambda m: m[0].replace("\xa0", " "), line) for line in lines)
    try:
        # Nodes, not objects: each value keeps its text, such as `no`, and its line number.
        if (root := yaml.compose(text, _Loader)) is None:
            raise PnpsError(f"{path} is empty. {_EXAMPLE_HINT}")
        return _parse_descriptions(root)
    except _NodeError as error:
        raise PnpsError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PnpsError(
            f"{path}, line {line_number}: not valid YAML ({error.problem}). "
            "Indent with spaces, and quote text that contains a colon or a symbol."
        ) from None
    except yaml.YAMLError, RecursionError:
        raise PnpsError(f"{path} is not YAML text. {_EXAMPLE_HINT}") from None


def _parse_descriptions(root: Node) -> Descriptions:
    fields = _parse_mapping(root)
    # The version is checked first, because a newer format may have unknown keys.
    if (node := fields.get("format")) and (version := _parse_text(node)) != str(FORMAT):
        if version.isdecimal() and float(version) > FORMAT:
            raise _NodeError(node, f"format {version} is newer than format {FORMAT}. Upgrade pnps.")
        raise _NodeError(node, f"{version!r} is not a format. Write `format: {FORMAT}`.")
    _check_keys(fields, ["format", *Descriptions.model_fields])
    if not (classes := tuple(map(_parse_class, _parse_list(fields.get("classes"))))):
        raise _NodeError(root, "there are no classes. List them under `classes:`.")
    lookalikes, source = _parse_phrases(fields.get("lookalikes")), _parse_text(fields.get("source"))
    return Descriptions(classes=classes, lookalikes=lookalikes, source=source)


def _parse_class(node: Node) -> ClassDescription:
    fields = _parse_mapping(node)
    _check_keys(fields, list(ClassDescription.model_fields))
    name, words, group = (_parse_text(fields.get(key)) for key in ("name", "words", "group"))
    if not name:
        raise _NodeError(node, "this class has no name. Add `name:`, spelt as in your data.")
    features = _parse_phrases(fields.get("features"))
    return ClassDescription(name=fields["name"].value, words=words, group=group, features=features)


def _parse_mapping(node: Node) -> dict[str, Node]:
    if not isinstance(node, MappingNode):
        raise _NodeError(node, f"expected `key: value` lines. {_EXAMPLE_HINT}")
    fields: dict[str, Node] = {}
    for key_node, value in node.value:
        if (key := _parse_text(key_node).lower()) in fields:
            raise _NodeError(key_node, f"{key!r} appears twice. Start each class with `- name:`.")
        if not isinstance(value, ScalarNode):  # Report errors at the key, not at the line below.
            value.start_mark = key_node.start_mark
        fields[key] = value
    return fields


def _check_keys(fields: dict[str, Node], valid_keys: Sequence[str]) -> None:
    for key, node in fields.items():
        if key not in valid_keys:
            nearest = difflib.get_close_matches(key, valid_keys, n=1)
            fix = f"Did you mean {nearest[0]!r}?" if nearest else f"Use {', '.join(valid_keys)}."
            raise _NodeError(node, f"unknown key {key!r}. {fix}")


def _parse_list(node: Node | None) -> list[Node]:
    if node is not None and node.value != "" and not isinstance(node, SequenceNode):
        raise _NodeError(node, "expected a list. Put each item on its own line, after `- `.")
    return [item for item in node.value if item.value != ""] if node else []


def _parse_phrases(node: Node | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(_parse_text, _parse_list(node)))))


def _parse_text(node: Node | None) -> str:
    if node is None:
        return ""
    if not isinstance(node, ScalarNode):
        raise _NodeError(node, "expected text. Quote it if it contains a colon or brackets.")
    text = " ".join(node.value.split())
    # YAML joins an over-indented item to the previous one.
    if " - " in text and node.end_mark.line > node.start_mark.line and not node.style:
        raise _NodeError(node, "the next item is indented too far. Align the dashes.")
    return text
