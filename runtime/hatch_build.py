"""Add the torch-free part of `src/pnps` to the wheel or the sdist.

Symbolic links would be shorter, but a clone on Windows turns them into text files.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSourceHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if not (root / "PKG-INFO").exists():  # An sdist has its own copy of the sources.
            root = root.parent
        package = root / "src" / "pnps"
        paths = [*package.glob("*.py"), package / "py.typed"]
        paths += [package / name for name in self.config["subpackages"]]
        is_wheel = self.target_name == "wheel"
        base = package.parent if is_wheel else root
        files = {str(path): path.relative_to(base).as_posix() for path in paths}
        build_data["force_include"].update(files)
        build_data["extra_metadata" if is_wheel else "force_include"][str(root / "LICENSE")] = (
            "LICENSE"
        )
