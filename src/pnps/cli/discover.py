"""`pnps discover`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from pnps.cli import options
from pnps.cli.failures import EXIT_UNREADABLE_IMAGES
from pnps.cli.terminal import create_table, create_text, format_count, print_result, print_warning


def discover(
    detector_path: options.DetectorPath,
    paths: options.Paths,
    output: Annotated[
        Path, Option("--output", "-o", metavar="CLUSTERS.csv", help="A row for each flagged image.")
    ],
    report: options.Report = None,
    false_alarm_rate: options.FalseAlarmRate = None,
    llm: Annotated[
        str | None,
        Option(metavar="PROVIDER/MODEL", help="Name the clusters with this LLM. It sees no image."),
    ] = None,
    context: options.Context = None,
    device: options.Device = None,
    backbone: options.MovedBackbone = None,
) -> None:
    """Cluster the flagged images, and suggest a class name for each cluster."""
    from pnps.report import ScoreReport
    from pnps.report.document import format_add_command
    from pnps.storage import check_output, replace_together

    options.check_context(context, llm)
    check_output(output, [".csv"], paths)
    if report:
        check_output(report, options.REPORT_SUFFIXES, [*paths, output])
    detector = options.load_detector(detector_path, device, backbone)
    discovery = detector.discover_classes(
        paths, false_alarm_rate=false_alarm_rate, llm=llm, context=context
    )
    with replace_together(output, report):
        discovery.write_csv(output)
        if report:
            score_report = ScoreReport(detector, false_alarm_rate, detector_path=detector_path)
            for result in discovery.results:
                score_report.add(result)
            score_report.write(report, discovery)
    print_result(
        f"Flagged {len(discovery.rows):,} of {format_count(len(discovery.results), 'image')}: "
        f"{len(discovery.labels):,} in {format_count(len(discovery.clusters), 'cluster')}.",
        "bold",
    )
    if discovery.clusters:
        table = create_table("suggested name", "cluster_id", "images")
        for cluster_id, name, indices in discovery.clusters:
            table.add_row(create_text(name), str(cluster_id), f"{len(indices):,}")
        print_result(table)
        print_result(f"Review the labels, then run: {format_add_command(detector_path, output)}")
    if unreadable := [result for result in discovery.results if result.error is not None]:
        examples = "; ".join(f"{result.path}: {result.error}" for result in unreadable[:20])
        print_warning(f"Skipped {format_count(len(unreadable), 'unreadable file')} ({examples}).")
        raise Exit(EXIT_UNREADABLE_IMAGES)
