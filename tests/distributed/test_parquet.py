import pytest
from pyarrow.parquet import read_table

from pnps.distributed import parquet, takes_parts, write_parts
from pnps.errors import PnpsError
from pnps.results import COLUMNS, Result


def create_rows(count, label="cat"):
    return [Result(f"{n}.jpg", label, 0.5, False, float(n), 0.25) for n in range(count)]


def read_rows(directory):
    return [Result(**row) for row in read_table(directory).to_pylist()]


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "FILE_ROW_COUNT", 4)
    return tmp_path / "out.parquet"


@pytest.mark.parametrize(("count", "files"), [(0, 1), (4, 1), (50, 13)])
def test_the_parts_read_as_one_table_in_order(directory, count, files):
    write_parts(create_rows(count), directory)
    assert (
        read_rows(directory) == create_rows(count)
        and tuple(read_table(directory).column_names) == COLUMNS
    )
    assert len(list(directory.glob("*.parquet"))) == files and (directory / "_SUCCESS").exists()


def test_a_rerun_keeps_equal_parts_and_leaves_no_stale_one(directory):
    write_parts(create_rows(14), directory)
    first = (directory / "part-000000.parquet").stat()
    new = create_rows(4) + create_rows(3, "dog")
    write_parts(new, directory)
    assert read_rows(directory) == new
    assert (directory / "part-000000.parquet").stat().st_ino == first.st_ino


def test_interrupted_run_keeps_the_old_table(directory):
    def interrupt_rows():
        yield from create_rows(13, "dog")
        raise KeyboardInterrupt

    write_parts(create_rows(6), directory)
    with pytest.raises(KeyboardInterrupt):
        write_parts(interrupt_rows(), directory)
    assert read_rows(directory) == create_rows(6)
    write_parts(create_rows(2), directory)
    assert read_rows(directory) == create_rows(2)


def test_concurrent_writer_is_rejected(directory):
    def write_concurrently():
        with pytest.raises(PnpsError, match="Another run"):
            write_parts(create_rows(1, "dog"), directory)
        yield from create_rows(5)

    write_parts(write_concurrently(), directory)
    assert read_rows(directory) == create_rows(5)


def test_foreign_files_are_preserved(directory):
    directory.mkdir()
    (directory / "part-00000-spark.parquet").write_text("someone's data")
    with pytest.raises(PnpsError, match="not a directory of parts"):
        write_parts(create_rows(1), directory)
    assert takes_parts(directory) and not takes_parts(directory / "part-00000-spark.parquet")
