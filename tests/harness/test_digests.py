import os

from vrepro import digests
from vrepro.paths import files_under, names_under


def test_names_are_in_the_order_of_paths_and_digest_alike(tmp_path):
    for name in ("a.py", "a/b.py", "a-b/c.py", "a/__pycache__/b.pyc", "z"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for name, target in {"a/up": tmp_path, "self": "self", "dangling": "none", "link": "a-b"}.items():
        (tmp_path / name).symlink_to(target)
    assert names_under(tmp_path) == ["a/b.py", "a-b/c.py", "a.py", "link/c.py", "z"]
    named = digests.digest_named(tmp_path, [*names_under(tmp_path), "dangling", "a"])
    assert named == digests.digest_files(tmp_path, sorted(files_under(tmp_path)))


def test_an_edit_that_keeps_size_and_time_changes_a_remembered_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_COARSEST_TICK_NS", 0)
    (file := tmp_path / "a.py").write_text("1")
    stat, before = file.stat(), digests.digest_named(tmp_path, ["a.py"])
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_text("2")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digests.digest_named(tmp_path, ["a.py"]) != before
