"""`pnps score`."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from pnps.cli import options
from pnps.cli.failures import EXIT_UNREADABLE_IMAGES
from pnps.cli.predictor_warnings import warn_if_drifted, warn_if_unguaranteed
from pnps.cli.terminal import format_count, print_status, print_warning
from pnps.errors import PnpsError
from pnps.progress import track_progress

if TYPE_CHECKING:
    from pnps.detector import Detector
    from pnps.results import Predictor, Result, Statistics

_MAX_OVERLAY_SIDE = 1024
_MAX_STEM_LENGTH = 48  # At up to 4 bytes a character, the name stays under 255 bytes.


def score(
    detector_path: options.PredictorPath,
    paths: options.Paths,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT", help="A .csv, .jsonl or .parquet file."),
    ] = None,
    report: options.Report = None,
    statistics_file: Annotated[
        Path | None, Option(metavar="OUT.json", help="Also write the counts and the drift test.")
    ] = None,
    anomaly_map_directory: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Also write each flagged image with its anomaly map."),
    ] = None,
    false_alarm_rate: options.FalseAlarmRate = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
) -> None:
    """Predict each image's class, or flag it as unknown. Prints CSV, a row for each image."""
    from pnps.images import find_images
    from pnps.results import DriftMonitor
    from pnps.results.writers import OUTPUT_SUFFIXES, write_results
    from pnps.storage import check_output, replace_together, write_atomically

    ray, parts_directory = ray or ray_address is not None, None
    if anomaly_map_directory:
        _check_overlay_directory(anomaly_map_directory, paths, ray)
    if ray:
        from pnps import distributed

        parts_directory = output if output and distributed.takes_parts(output) else None
    if parts_directory:
        distributed.check_parts(parts_directory)
    elif output:
        check_output(output, OUTPUT_SUFFIXES, paths)
    if report:
        check_output(report, options.REPORT_SUFFIXES, [*paths, output])
    if statistics_file:
        other_files = [*paths, output, report, detector_path / "detector.json"]
        check_output(statistics_file, [".json"], other_files)
    predictor = options.load_predictor(detector_path, "cpu" if ray else device, backbone)
    if anomaly_map_directory and not predictor.has_anomaly_maps:
        raise PnpsError(
            f"--anomaly-map-directory requires anomaly maps, and {detector_path} computes none: "
            "fit it with --detect-defects."
        )
    warn_if_unguaranteed(predictor, false_alarm_rate)
    monitor = DriftMonitor(predictor, false_alarm_rate)
    if report:
        from pnps.report import ScoreReport

        score_report = ScoreReport(
            _require_detector(predictor, "--report"), false_alarm_rate, detector_path=detector_path
        )

    def record_results(results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            monitor.add_result(result)
            if report:
                score_report.add(result)
            if anomaly_map_directory and result.unknown:
                _write_overlay(result, predictor, anomaly_map_directory)
            yield result

    images = find_images(paths)
    with replace_together(output, report, statistics_file), ExitStack() as stack:
        results: Iterator[Result]
        if ray:
            detector = _require_detector(predictor, "--ray")
            cluster = stack.enter_context(distributed.connect(ray_address, device or "auto"))
            cluster_results = distributed.stream(cluster, detector, images, false_alarm_rate)
            results = stack.enter_context(closing(cluster_results))
        else:
            has_overlays = anomaly_map_directory is not None
            results = predictor.stream(images, false_alarm_rate, return_anomaly_maps=has_overlays)
        if output or not sys.stdout.isatty():  # In a terminal, the rows show the progress.
            # Counting lists the files a second time, which would leave a cluster idle.
            total = None if ray else sum(1 for _ in find_images(paths))
            results = track_progress(results, "Scoring images", total)
        if parts_directory:
            distributed.write_parts(record_results(results), parts_directory, predictor.detector_id)
        else:
            write_results(record_results(results), output, predictor.detector_id)
        statistics = monitor.compute_statistics()
        if report:
            score_report.write(report)
        if statistics_file:
            with write_atomically(statistics_file) as temporary_path:
                temporary_path.write_text(json.dumps(asdict(statistics), indent=2) + "\n")
    warn_if_drifted(statistics)
    print_status(_format_counts(statistics), "bold")
    if statistics.unreadable_count:
        raise Exit(EXIT_UNREADABLE_IMAGES)


def _require_detector(predictor: Predictor, option: str) -> Detector:
    from pnps.detector import Detector

    if not isinstance(predictor, Detector):
        raise PnpsError(f"{option} requires a detector directory: pass one, or omit {option}.")
    return predictor


def _check_overlay_directory(directory: Path, input_paths: list[str], ray: bool) -> None:
    from pnps.storage import check_writable

    if ray:
        raise PnpsError("--anomaly-map-directory cannot be combined with --ray: omit one of them.")
    resolved_directory = directory.resolve()
    for path in input_paths:
        if resolved_directory.is_relative_to(os.path.realpath(path)):
            raise PnpsError(
                f"--anomaly-map-directory {directory} is inside the input {path}, so its files "
                "would be scored: choose a directory outside the inputs."
            )
    check_writable(directory, directory)


def _write_overlay(result: Result, predictor: Predictor, directory: Path) -> None:
    from pnps.images import UnreadableImageError
    from pnps.results.overlay import decode_with_overlay
    from pnps.storage import open_atomically

    if (path := result.path) is None or result.anomaly_map is None:
        return
    try:
        image = decode_with_overlay(
            path, result.anomaly_map, predictor.pixel_ranges, _MAX_OVERLAY_SIDE
        )
    except UnreadableImageError as error:
        print_warning(f"{path} has no overlay, since it could not be read again: {error}.")
        return
    # The hash separates equal stems, also on a case-insensitive file system.
    stem = re.sub(r"^-|[^\w-]", "_", Path(path).stem[:_MAX_STEM_LENGTH])
    digest = hashlib.sha256(os.fsencode(Path(path).absolute())).hexdigest()[:16]
    with open_atomically(directory / f"{stem}-{digest}.png") as file:
        image.save(file, "PNG", compress_level=1)


def _format_counts(statistics: Statistics) -> str:
    count = statistics.unreadable_count
    return (
        f"{format_count(statistics.image_count, 'image')}: {statistics.known_count:,} known, "
        f"{statistics.unknown_count:,} unknown{f', {count:,} unreadable' if count else ''}."
    )
