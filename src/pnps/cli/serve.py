"""`pnps serve`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pnps.cli import options
from pnps.cli.predictor_warnings import warn_if_unguaranteed
from pnps.cli.terminal import print_status
from pnps.errors import PnpsError

if TYPE_CHECKING:
    from pnps.results import Predictor

TOKEN_VARIABLE = "PNPS_TOKEN"


def serve(
    detector_path: options.PredictorPath,
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 selects a free port.")
    ] = 8000,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help=f"0.0.0.0 accepts other machines, and requires a token in {TOKEN_VARIABLE}.",
        ),
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Also accept this Host header, as a proxy forwards it."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Accept other machines without a token.")
    ] = False,
    false_alarm_rate: options.FalseAlarmRate = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Score images over HTTP, and reload the detector when it changes."""
    from pnps import serve as server
    from pnps.serve.reloading import Reloader
    from pnps.serve.server import is_loopback

    # A secret that comes from a file often ends with a newline.
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if not (is_loopback(host) or token or allow_unauthenticated):
        raise PnpsError(
            f"--host {host} accepts other machines, and {TOKEN_VARIABLE} is not set: set it to a "
            "secret bearer token, or pass --allow-unauthenticated."
        )

    def load_predictor() -> Predictor:
        predictor = options.load_predictor(detector_path, device, backbone)
        warn_if_unguaranteed(predictor, false_alarm_rate)
        return predictor

    reloader = Reloader(detector_path, load_predictor, false_alarm_rate)
    app = server.create_app(load_predictor(), false_alarm_rate, token=token)
    with reloader.watch_path(app, lambda new_id: print_status(f"Reloaded: detector {new_id}.")):
        server.serve(
            app,
            host,
            port,
            allowed_hosts=allow_host or (),
            on_listening=lambda url: print_status(f"Listening on {url} (Ctrl+C stops it).", "bold"),
        )
