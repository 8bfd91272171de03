"""Arguments in, `rich` out. Each command imports what it needs only when it runs."""

from pnps.cli.app import app, main

__all__ = ["app", "main"]
