import os
import shutil
import subprocess
import tarfile

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, UsageError
from gpufleet.model import Task
from gpufleet.tasks import bundle
from tests.support.requirements import missing


@pytest.fixture
def workdir(tmp_path):
    (tmp_path / "code").mkdir()
    return tmp_path / "code"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def pack(workdir, progress=lambda *_: None, deadline=None):
    return bundle.pack(
        Task(name="t", workdir=workdir), workdir.parent / "out", progress, deadline or Deadline()
    )


def packed(workdir):
    with tarfile.open(pack(workdir)) as archive:
        return {member.name: member for member in archive if not member.isdir()}


def test_it_leaves_out_exactly_what_git_does(workdir):
    if not shutil.which("git"):
        missing("git")
    rules = {
        ".gitignore": "\ufeff*.log\r\n/top\nbuild/\n!build/kept\ndata/*\n!data/small\n"
        "**/cache\nbad\\\n!\n[z-a]\n",
        "lib/.gitignore": "!wanted.log\n/local\n",
        "again/.gitignore": "# note\n\n!build/  \nout/**\n!out/**/\n!*.txt\n",
        "only/.gitignore": "*\n!*/\n!*.py\n",
    }
    names = (
        "a.py a.log top lib/top lib/wanted.log lib/other.log lib/local local lib/deep/local "
        "build/kept lib/build data/big data/small/x lib/deep/cache/x "
        "only/x.py only/deep/y.py only/deep/y.txt é "
        "again/build/x again/out/a/b.txt again/out/a/c again/out/d"
    )
    write(workdir, rules | dict.fromkeys(names.split(), "x"))
    subprocess.run(["git", "init", "-q"], cwd=workdir, check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-standard"]
    by_git = subprocess.run(listing, cwd=workdir, check=True, capture_output=True, text=True).stdout

    assert set(packed(workdir)) == set(by_git.strip("\0").split("\0"))


@pytest.mark.parametrize(
    ("above", "kept"),
    [
        ({".git/HEAD": "", ".gitignore": ".env\n/code/out"}, {"a.py"}),
        ({".gitignore": ".env"}, {"a.py", ".env", "out"}),
        ({".git/HEAD": "", ".gitignore": "*\n!*/\n!.bashrc"}, {"a.py", ".env", "out"}),
        ({".git/HEAD": "", ".gitignore": ".env\ncode/"}, {"a.py", "out"}),
    ],
    ids=["in a repository", "in none", "in one for dotfiles", "in one that ignores the workdir"],
)
def test_the_rules_above_a_workdir_hold_within_its_repository(workdir, above, kept):
    write(workdir.parent, above)
    write(workdir, dict.fromkeys(["a.py", ".env", "out"], "x"))
    assert set(packed(workdir)) == kept


def test_a_workdir_whose_every_file_is_ignored_is_refused(workdir):
    write(workdir.parent, {".git/HEAD": "", ".gitignore": "*.py", "code/lib/a.py": "x"})
    with pytest.raises(UsageError, match="the job would get none"):
        bundle.measure(Task(name="t", workdir=workdir))


def test_skyignore_adds_to_gitignore_and_overrules_it(workdir):
    write(workdir, {".gitignore": "*.cfg\n.*ignore", ".skyignore": "docs\n!run.cfg"})
    write(workdir, dict.fromkeys(["run.cfg", "other.cfg", "docs/a", "a.py"], ""))
    assert set(packed(workdir)) == {"run.cfg", "a.py"}


def test_modes_links_and_odd_names_are_kept_and_pipes_left_out(workdir):
    long_name = "/".join(["d" * 90] * 3)
    write(workdir, {"run.sh": "x", long_name: "x", "new\nline": "x"})
    (workdir / "run.sh").chmod(0o750)
    (workdir / "loop").symlink_to(".")
    (workdir / "broken").symlink_to("/nowhere")
    os.mkfifo(workdir / "pipe")

    members = packed(workdir)

    assert set(members) == {"run.sh", long_name, "new\nline", "loop", "broken"}
    assert (members["run.sh"].mode, members["run.sh"].uid) == (0o750, 0)
    assert (members["loop"].linkname, members["broken"].linkname) == (".", "/nowhere")


def test_measure_counts_what_travels(workdir, tmp_path):
    write(tmp_path, {"code/a": "12345", "code/.git/big": "x" * 99, "mount": "123"})
    assert bundle.measure(Task(name="t", workdir=workdir, file_mounts={"/m": tmp_path / "mount"})) == 8


def test_too_much_is_refused_with_the_largest_files(workdir):
    write(workdir, {"a.py": "x", "weights.bin": ""})
    os.truncate(workdir / "weights.bin", bundle.MAX_BUNDLE_BYTES)
    for attempt in (lambda: pack(workdir), lambda: bundle.measure(Task(name="t", workdir=workdir))):
        with pytest.raises(UsageError, match=r"limit is 500 MB. The largest: \S+weights.bin \(500.0 MB\)"):
            attempt()


def test_too_many_files_are_refused(workdir, monkeypatch):
    monkeypatch.setattr(bundle, "MOST_FILES", 2)
    write(workdir, dict.fromkeys("abc", ""))
    with pytest.raises(UsageError, match="more than 2 files"):
        pack(workdir)


@pytest.mark.parametrize("field", ["workdir", "file_mounts"])
def test_a_missing_source_is_named(tmp_path, field):
    source = tmp_path / "absent"
    task = Task(name="t", **{field: source if field == "workdir" else {"/data": source}})
    with pytest.raises(UsageError, match="absent: No such file"):
        bundle.measure(task)


def test_progress_rises_through_one_large_file_and_the_archive_is_private(workdir):
    write(workdir, {"big": "x" * 1_000_000})
    fractions = []
    archive = pack(workdir, lambda step, fraction: fractions.append(fraction))
    assert fractions == sorted(fractions)
    assert len(fractions) > 10
    assert fractions[-1] == 1
    assert archive.stat().st_mode & 0o077 == 0


def test_cancelling_leaves_no_archive(workdir):
    write(workdir, {"big": "x" * 1_000_000})
    deadline = Deadline()
    with pytest.raises(Cancelled):
        pack(workdir, lambda *_: deadline.cancel(), deadline)
    assert list((workdir.parent / "out").iterdir()) == []


@pytest.mark.parametrize("name", [".skyignore", ".gitignore"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_ignore_file_holds_however_it_was_saved(workdir, name, encoding):
    write(workdir, {"train.py": "x", ".env": "TOKEN=x", "données": "x"})
    (workdir / name).write_bytes(".env\r\ndonnées\r\n".encode(encoding))
    assert set(packed(workdir)) == {"train.py", name}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        # What `echo .env >> .skyignore` leaves in Windows PowerShell.
        (lambda path: path.write_bytes(b"*.log\n" + ".env\r\n".encode("utf-16-le")), "is not a text file"),
        (lambda path: path.write_bytes(".env\n".encode("utf-16")[:-1]), "is not UTF-16-LE text"),
        (lambda path: path.symlink_to("absent"), "is a broken link"),
        (os.mkfifo, "special file"),
    ],
)
def test_an_ignore_file_that_cannot_be_read_stops_the_upload(workdir, make, cause):
    write(workdir, {"train.py": "x", ".env": "TOKEN=x"})
    make(workdir / ".skyignore")
    with pytest.raises(UsageError, match=rf"\.skyignore.*{cause}"):
        bundle.measure(Task(name="t", workdir=workdir))
