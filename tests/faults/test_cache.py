from pnps import Detector
from tests.cli.running import pnps


def test_cache_lists_and_clears_only_its_own_files(
    saved, task, encoded_images, tmp_path, monkeypatch
):
    def count_encoded_images():
        encoded_images.clear()
        detector = Detector.load(saved)
        detector.predict(task / "ood" / "white")
        detector.extractor.cache.close()
        return len(encoded_images)

    root = tmp_path / "cache"
    monkeypatch.setenv("PNPS_CACHE", str(root))
    assert pnps("cache").status == 0 and not root.exists()
    assert [count_encoded_images(), count_encoded_images()] == [10, 0]
    foreign = [root / name for name in ("a.txt", "engines/text-mine.safetensors", "llm/a.txt")]
    generated = [root / "llm" / f"{'a' * 64}.txt", root / "unpacked" / ("a" * 40) / "00000.png"]
    for path in foreign + generated:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    counts = [line.split()[:2] for line in pnps("cache").out.splitlines()]
    assert all(row in counts for row in (["results", "10"], ["engines", "1"], ["llm", "1"]))
    assert pnps("cache", "--clear", "--clear-llm").status == 0
    assert {path for path in root.rglob("*") if path.is_file()} == set(foreign)
    assert count_encoded_images() == 10
