"""The entry point of the `pnps` command and of `python -m pnps`."""

import gc
import sys

from pnps.cli import main


def run() -> None:
    # Importing torch allocates a million objects, so collect garbage less often, and not at exit.
    gc.set_threshold(50_000)
    status = main()
    # These nanobind extensions would report frozen objects as leaks.
    if not sys.modules.keys() & {"triton", "onnx"}:
        gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
