"""Self-contained HTML pages, which may load nothing from another host. No torch is imported."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from pnps.escaping import escape_surrogates


def render_page(
    package: str, name: str, scripts: Sequence[str] = (), *, served: bool = False, **values: Any
) -> str:
    """Render `assets/NAME.html` of `package`, with dom.js and `scripts` as one inline module.

    Only a `served` page may send requests, and only to its own origin.
    """
    loader = ChoiceLoader([PackageLoader(source, "assets") for source in (package, __name__)])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    paths = [files(__name__) / "assets" / "dom.js"]
    paths += [files(package) / "assets" / script_name for script_name in scripts]
    # Text mode converts CRLF to LF, as a browser does before it hashes the script.
    script = "\n".join(path.read_text("utf-8") for path in paths)
    # The browser runs only this script, whatever a file name or class name contains.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    ) + ("; connect-src 'self'" if served else "")
    template = environment.get_template(f"{name}.html")
    return escape_surrogates(template.render(script=script, policy=policy, **values))
