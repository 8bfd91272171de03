"""Warnings about a predictor's calibration and its results."""

from typing import TYPE_CHECKING

from pnps.cli.terminal import format_count, format_percent, print_warning

if TYPE_CHECKING:
    from pnps.results import Predictor, Statistics


def warn_if_unguaranteed(predictor: Predictor, false_alarm_rate: float | None = None) -> None:
    """Print a warning if `predictor` has too few calibration groups for `false_alarm_rate`."""
    from pnps.calibration import count_required_groups

    if not predictor.guarantees(false_alarm_rate):
        rate = predictor.get_false_alarm_rate(false_alarm_rate)
        count = predictor.calibration_group_count
        cause = f"only {count:,} independent" if count else "no"
        print_warning(
            f"The false-alarm rate of {format_percent(rate)} is not guaranteed, and p_value is "
            f"empty: the threshold is an estimate, with {cause} held-out images to set it. Run "
            f"`pnps calibrate` on at least {count_required_groups(rate):,} unrelated images of the "
            "known classes."
        )


def warn_if_drifted(statistics: Statistics) -> None:
    """Print a warning with the next steps if `statistics` shows drift."""
    if statistics.drift_detected:
        readable = format_count(statistics.known_count + statistics.unknown_count, "image")
        print_warning(
            f"Drift: {statistics.unknown_count:,} of {readable} are flagged, and a false-alarm "
            f"rate of {format_percent(statistics.false_alarm_rate)} explains at most "
            f"{statistics.drift_limit:,}. Run `pnps discover` to cluster them. If they are new "
            "classes, learn them with `pnps add --labels`, or improve their detection with "
            "`pnps adapt`. If they are known classes that look different, run `pnps calibrate` "
            "on such images."
        )
