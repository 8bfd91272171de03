import re
from collections import Counter

from pnps import Detector
from pnps.cli.demo import write_samples
from tests.cli.running import pnps


def test_demo_leaves_its_files_and_overwrites_none(tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (notes := tmp_path / "pnps-demo" / "report.html").parent.mkdir()
    notes.write_text("mine")
    run = pnps("demo", "--backbone", tiny_siglip)
    assert run.status == 0 and "pnps-demo-2" in run.out, run
    assert list(notes.parent.iterdir()) == [notes] and notes.read_text() == "mine"
    root = tmp_path / "pnps-demo-2"
    totals = re.search(r"caught (\d+) of 43 unknown images, \d+ false alarms? in 40.$", run.out)
    assert int(totals[1]) == len((root / "clusters.csv").read_text().splitlines()) - 1 > 0
    assert (root / "report.html").stat().st_size > 10_000
    assert len(Detector.load(root / "detector").classes) == 4 + ("4. add" in run.out)


def test_demo_uses_no_image_twice(tmp_path):
    write_samples(tmp_path)
    paths = list(tmp_path.rglob("*.*"))
    counts = Counter(path.relative_to(tmp_path).parts[0] for path in paths)
    assert counts == {"train": 80, "test": 40, "new": 43, "later": 10}
    assert len({path.read_bytes() for path in paths}) == len(paths)
