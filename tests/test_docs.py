"""Every sh and python block of the manual runs, in page order, with the tiny backbone.

Each page starts in a copy of the directory that `pnps demo` writes.
`<!-- not run: REASON -->` on the line before a block leaves it out.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

from pnps.encoders import DEFAULT_BACKBONE, Checkpoint
from pnps.errors import PnpsError
from tests.cli.running import pnps

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

EXTRAS = {"onnxruntime", "ray"}  # The test extra lacks them on Python 3.15.
BLOCK = re.compile(
    r"^(?P<skip> *<!-- not run: \S.*-->\n+)? *```(?P<language>\w*).*\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
# A real shell runs each block. Its `pnps` sends the command to this process, to import torch once.
PRELUDE = """
set -eo pipefail
PATH={programs}:$PATH
pnps() {{
    # A server in the background must be a process of its own, for the block to stop.
    if [ "$1" = serve ] && [ "$BASH_SUBSHELL" -gt 0 ]; then exec python -m pnps "$@"; fi
    printf '%s\\0' "$PWD" "$@" > {ipc_directory}/arguments
    for name in $(compgen -e); do printf '%s=%s\\0' "$name" "${{!name}}"; done \\
        > {ipc_directory}/environment
    echo > {ipc_directory}/requests
    read -r status < {ipc_directory}/responses
    cat {ipc_directory}/out || true
    return "$status"
}}
reject() {{ echo 'This block installs or downloads: mark it "not run".' >&2; exit 1; }}
for name in pip pipx uv uvx git pytest; do eval "$name() {{ reject; }}"; done
curl() {{ [[ "$*" == *//127.0.0.1:* ]] || reject; command curl --noproxy '*' "$@"; }}
trap 'printf %s "$PWD" > {ipc_directory}/directory; echo end > {ipc_directory}/requests' EXIT
"""


def iterate_blocks(text):
    """Yield the language, first line number and code of each runnable block."""
    for match in BLOCK.finditer(text):
        if match["language"] in ("sh", "bash", "python") and not match["skip"]:
            line = text.count("\n", 0, match.start("code"))
            yield match["language"], line, dedent(match["code"])


def handle_request(ipc_directory):
    directory, *arguments = (ipc_directory / "arguments").read_text().split("\0")[:-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for entry in (ipc_directory / "environment").read_text().split("\0")[:-1]:
            patch.setenv(*entry.split("=", 1))
        run = pnps(*arguments)
    if extra := re.search(r"pnps\[\w+\]|\.\[\w+\]", run.err if run.status else ""):
        pytest.skip(f"the page needs the extra {extra[0]}")
    print("$ pnps", *arguments, f"\n{run.err}")
    (ipc_directory / "out").write_text(run.out)
    (ipc_directory / "responses").write_text(f"{run.status}\n")


def run_shell(code):
    if "pnps serve" in code:
        pytest.importorskip("fastapi")
    programs = shlex.quote(str(Path(sys.executable).parent))
    with tempfile.TemporaryDirectory() as name:
        ipc_directory = Path(name)
        for pipe in ("requests", "responses"):
            os.mkfifo(ipc_directory / pipe)
        # Open for writing too, so that it does not end each time the shell closes it.
        with os.fdopen(os.open(ipc_directory / "requests", os.O_RDWR)) as requests:
            command = [
                "bash",
                "-c",
                PRELUDE.format(ipc_directory=ipc_directory, programs=programs) + code,
            ]
            shell = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
            try:
                while requests.readline() != "end\n":
                    handle_request(ipc_directory)
                status = shell.wait()
            finally:
                with suppress(ProcessLookupError):  # Also end its background processes.
                    os.killpg(shell.pid, signal.SIGKILL)
                shell.wait()
        os.chdir((ipc_directory / "directory").read_text())  # A `cd` applies to later blocks.
    assert status == 0, code


def run_page(text, name):
    namespace = {"__name__": "__main__"}
    for language, line, code in iterate_blocks(text):
        if language == "python":
            exec(compile("\n" * line + code, name, "exec"), namespace)
        else:
            run_shell(code)


@pytest.fixture(scope="module")
def demo_directory(tiny_siglip, tiny_defect_backbone, tmp_path_factory):
    """The output of `pnps demo`. The tiny models replace the default ones in this module."""

    def find_checkpoint(name, revision=None, find=Checkpoint.find):
        models = {DEFAULT_BACKBONE: tiny_siglip, "facebook/dinov2-small": tiny_defect_backbone}
        return find(models.get(name, name), revision)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "find", find_checkpoint)
        directory = tmp_path_factory.mktemp("demo")
        assert pnps("demo", "-o", directory).status == 0
        yield directory


@pytest.fixture
def working_directory(demo_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "demo"))


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_outside_the_site_resolve(name):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / name).read_text())
    assert [target for target in targets if not (ROOT / target).exists()] == []


@pytest.mark.parametrize(
    "page", [x for x in PAGES if any(iterate_blocks(x.read_text()))], ids=lambda page: page.name
)
def test_examples_run(page, working_directory):
    try:
        run_page(page.read_text(), str(page))
    except PnpsError as error:
        if "has no build for Python" not in str(error):
            raise
        pytest.skip(str(error))
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        pytest.skip(f"the page needs {error.name}")


@pytest.mark.parametrize(
    "block",
    [
        "```sh\npnps score detector new/ --no-such-flag | head\n```",
        "```sh\npnps --version\nfalse\npnps --version\n```",
        "- a list\n\n  ```python\n  assert False\n  ```",
    ],
)
def test_broken_example_fails(block, working_directory):
    with pytest.raises(AssertionError):
        run_page(block, "page")
    run_page(re.sub(r"( *```\w)", r"<!-- not run: it is broken -->\n\1", block), "page")
