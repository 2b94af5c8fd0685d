"""A database can be read as it is, and written as a copy. `run_protected` checks that the user's stays unchanged."""

import shutil
import sqlite3

import pytest

from tests.running.running import make_project, run_protected

SIZES = pytest.mark.parametrize("padding", [0, 3_000_000], ids=["small", "large"])
SCRATCH_IS_SMALL = """
import glob, os, tempfile
print(sum(map(os.path.getsize, glob.glob(tempfile.gettempdir() + "/../*/*"))) < 1_000_000)
"""


def make_sqlite(path, padding, journal):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(f"""
        pragma journal_mode = {journal};
        create table padding as select zeroblob({padding});
        pragma wal_checkpoint(truncate);
        create table samples (label);
        insert into samples values (1), (2);
    """)
    return connection


@SIZES
@pytest.mark.parametrize("state", ["rollback journal", "wal, closed", "wal, open elsewhere", "wal, without its index"])
@pytest.mark.parametrize("arguments", ["'data.db'", "'file:data.db?mode=ro', uri=True"])
def test_sqlite_is_read_whole_and_in_place(tmp_path, padding, state, arguments):
    project = make_project(tmp_path / "project")
    folder = tmp_path if state == "wal, without its index" else project
    writer = make_sqlite(folder / "data.db", padding, "wal" if "wal" in state else "delete")
    if state == "wal, closed":
        writer.close()
    for name in ("data.db", "data.db-wal") if folder != project else ():
        shutil.copy(folder / name, project)
    code = f"import sqlite3\ndatabase = sqlite3.connect({arguments})\n"
    code += "print(database.execute('select * from samples').fetchall())" + SCRATCH_IS_SMALL
    assert run_protected(tmp_path, code).lines == ["[(1,), (2,)]", "True"]


@SIZES
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_sqlite_answers_writes_as_the_real_file_does(tmp_path, padding, journal, capsys, monkeypatch):
    code = """
import sqlite3
database, other = sqlite3.connect("data.db"), sqlite3.connect("data.db")
database.row_factory = lambda cursor, row: list(row)
database.create_function("double", 1, lambda x: 2 * x)
database.execute("pragma foreign_keys = on")
print(database.execute("pragma journal_mode = WAL").fetchall())
database.execute("create table if not exists samples (label)")
database.execute("create temp table seen as select 7")
cursor = database.cursor()
cursor.executemany("insert into samples values (double(?))", ((each,) for each in (2, 3)))
database.commit()
cursor.execute("delete from samples")
database.rollback()
print(cursor.execute("select * from samples, seen").fetchall(), cursor.execute("pragma foreign_keys").fetchall())
print(other.execute("select count(*) from samples").fetchall(), isinstance(database, sqlite3.Connection))
"""
    for folder in (make_project(tmp_path / "project"), tmp_path):
        make_sqlite(folder / "data.db", padding, journal).close()
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert run_protected(tmp_path, code).lines == capsys.readouterr().out.splitlines()


@SIZES
def test_a_database_that_may_not_be_written_is_read(tmp_path, padding):
    make_sqlite(path := make_project(tmp_path / "project") / "data.db", padding, "wal").close()
    path.chmod(0o444)
    code = "import sqlite3; print(sqlite3.connect('data.db').execute('select * from samples').fetchall())"
    assert run_protected(tmp_path, code).lines == ["[(1,), (2,)]"]


def test_duckdb_is_read_in_place(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    with duckdb.connect(make_project(tmp_path / "project") / "data.duckdb") as database:
        database.execute("create table samples as select 7")
    code = """
        import duckdb
        for name in ("new.duckdb", ":memory:"):
            duckdb.connect(name).execute("create table results as select 1")
        print(duckdb.connect("data.duckdb").execute("select * from samples").fetchall())
    """
    assert run_protected(tmp_path, code).lines == ["[(7,)]"]


@SIZES
@pytest.mark.parametrize("settings", ["readonly=True", "map_size=2**30"])
def test_lmdb_is_read_in_place_and_written_as_a_copy(tmp_path, padding, settings):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(make_project(tmp_path / "project") / "images"), max_dbs=2) as environment:
        labels = environment.open_db(b"labels")
        with environment.begin(write=True) as transaction:
            transaction.put(b"padding", bytes(padding))
            transaction.put(b"0", b"cat", db=labels)
    code = f"""
import lmdb
images = lmdb.open("images", max_dbs=2, {settings})
labels = images.open_db(b"labels")
print(images.begin(labels).get(b"0"))
{SCRATCH_IS_SMALL}
with lmdb.open("new") as new, new.begin(write=True) as transaction:
    transaction.put(b"0", b"new")
if {"readonly" not in settings}:
    with images.begin(labels, write=True) as transaction:
        transaction.put(b"0", b"dog")
print(images.begin(db=labels).get(b"0"), lmdb.Environment("new", readonly=True).begin().get(b"0"))
"""
    last = "b'cat' b'new'" if "readonly" in settings else "b'dog' b'new'"
    assert run_protected(tmp_path, code).lines == ["b'cat'", "True", last]
