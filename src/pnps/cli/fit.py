"""`pnps fit`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from pnps.cli import options
from pnps.cli.advice import print_summary
from pnps.errors import PnpsError


def fit(
    train: options.Train = None,
    *,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DETECTOR", help="The directory to write.")
    ],
    classes: options.Classes = None,
    classifier: Annotated[
        str | None, Option(metavar="NAME|DIRECTORY", help="A classifier, whose labels are kept.")
    ] = None,
    class_names: Annotated[
        str | None, Option(metavar="NAMES", help="The classifier's classes, in logit order.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None,
        Option(metavar="R", help="The fraction of known images to flag (default 0.05)."),
    ] = None,
    class_false_alarm_rate: Annotated[
        list[str] | None, Option(metavar="CLASS=R", help="The rate for one class. Repeatable.")
    ] = None,
    class_conditional: Annotated[bool | None, Option(help="Set a threshold per class.")] = None,
    outliers: Annotated[list[str] | None, Option(metavar="DIR", help="OOD examples.")] = None,
    calibration: Annotated[
        list[str] | None, Option(metavar="DIR", help="Other known images, to set the threshold.")
    ] = None,
    unlabelled: Annotated[
        list[str] | None, Option(metavar="PATH", help="Run `adapt` on these after the fit.")
    ] = None,
    method: Annotated[
        Literal["auto", "paper"] | None, Option(help="auto tunes an ensemble; paper is PNPS.")
    ] = None,
    fine_tune: Annotated[
        bool | None, Option(help="Fine-tune a small encoder. The default does so where it helps.")
    ] = None,
    detect_defects: Annotated[
        bool | None, Option(help="Find and map small defects. TRAIN may be a flat directory.")
    ] = None,
    defect_image_size: Annotated[
        int | None, Option(metavar="PIXELS", help="The input side for defects: a multiple of 14.")
    ] = None,
    descriptions: options.Descriptions = None,
    llm: options.Llm = None,
    context: options.Context = None,
    backbone: options.Backbone = None,
    precision: options.Precision = None,
    fast: options.Fast = None,
    device: options.Device = None,
    seed: options.Seed = None,
    config: options.Config = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
) -> None:
    """Fit a detector on labelled images, or on class names alone."""
    from pnps.detector import Detector
    from pnps.detector.serialization import check_destination

    options.check_context(context, llm)
    settings = options.load_settings(
        config,
        method=method,
        false_alarm_rate=false_alarm_rate,
        class_conditional=class_conditional,
        class_false_alarm_rates=dict(map(_parse_rate, class_false_alarm_rate or ())) or None,
        fine_tune=fine_tune,
        detect_defects=detect_defects,
        defect_image_size=defect_image_size,
        backbone=backbone,
        precision=precision,
        fast=fast,
        device=device,
        seed=seed,
    )
    check_destination(output)
    with ExitStack() as stack:
        embedder = None
        if ray or ray_address is not None:
            from pnps import distributed

            cluster = stack.enter_context(distributed.connect(ray_address, settings.device))
            embedder = distributed.embedder(cluster)
        detector = Detector.fit(
            train,
            classes=classes,
            descriptions=descriptions,
            llm=llm,
            context=context,
            outliers=outliers,
            calibration=calibration,
            unlabelled=unlabelled,
            classifier=classifier,
            class_names=class_names,
            settings=settings,
            embedder=embedder,
        )
    detector.save(output)
    print_summary(detector, output)


def _parse_rate(text: str) -> tuple[str, str]:
    name, _, rate = text.rpartition("=")
    if not name:
        raise PnpsError(f"--class-false-alarm-rate is {text!r}. Pass CLASS=R, such as cat=0.01.")
    return name, rate
