from pathlib import Path

import pytest

from attnix.errors import AttnixError
from attnix.toolchain.lock import Lock, Package, describe_changes, format_lock, read_lock
from attnix.toolchain.request import read_requests

NIX = Path(__file__).resolve().parents[2] / "nix"
LOCKS = sorted((NIX / "locks/toolchains").iterdir())


def wheel(name, version):
    return Package(name, version, f"{name}-{version}-py3-none-any.whl", 1, "0" * 64)


def test_each_toolchain_has_a_lock_and_each_lock_a_toolchain():
    assert {path.stem for path in LOCKS} == read_requests(NIX / "toolchains.toml").keys()


@pytest.mark.parametrize("path", LOCKS, ids=lambda path: path.stem)
def test_a_committed_lock_round_trips_and_names_no_address(path):
    assert format_lock(read_lock(path)) == path.read_text()
    assert "://" not in path.read_text()


def test_a_lock_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "lock.json"
    path.write_bytes(b"\xef\xbb\xbf" + LOCKS[0].read_bytes().replace(b"\n", b"\r\n"))
    assert read_lock(path) == read_lock(LOCKS[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "has format version 2"),
        ('{"version": 1, "conda": [{"na', "is not a toolchain lock"),
        ('{"version": 1, "conda": [{"name": "a"}]}', "is not a toolchain lock"),
        ('{"version": 1, "Conda": []}', "is not a toolchain lock"),
        ("[]", "is not a toolchain lock"),
    ],
)
def test_a_bad_lock_is_named(tmp_path, text, message):
    path = tmp_path / "lock.json"
    path.write_text(text)
    with pytest.raises(AttnixError, match=message):
        read_lock(path)


def test_a_lock_that_links_to_itself(tmp_path):
    (tmp_path / "lock.json").symlink_to("lock.json")
    with pytest.raises(AttnixError, match=r"cannot read .*symbolic links"):
        read_lock(tmp_path / "lock.json")


def test_changes_are_listed_by_name():
    old = Lock(wheels=(wheel("a", "1"), wheel("b", "1"), wheel("same", "1")))
    new = Lock(wheels=(wheel("b", "2"), wheel("c", "1"), wheel("same", "1")))
    assert describe_changes(old, new) == [
        "removed a-1-py3-none-any.whl",
        "changed b-1-py3-none-any.whl -> b-2-py3-none-any.whl",
        "added c-1-py3-none-any.whl",
    ]
