"""An index of our own with the real one's quirks, so that a plain clone covers them too."""

import json

import pytest

from attnix.wheels import update
from attnix.wheels.index import read_index
from wheels.upstream import MANYLINUX, ROOT, fa2, fa3

INDEX = ROOT / "tests/wheels/data/packages.md"
QUERY = "--python 3.12 --torch 2.8 --cuda 12.8 --os-arch linux_x86_64 --glibc 2.36"
PLAIN = "linux_x86_64"


def wheel(release, version="2.8.3", label="cu128torch2.8", abi="cp312", platform=MANYLINUX):
    return fa2(version, label, abi, platform, release)


ARM = "--os-arch linux_aarch64"
ANSWERS = {
    "": wheel("v0.7.16"),
    "--glibc 2.17": wheel("v0.2.1", "2.7.4.post1", platform=PLAIN),
    "--fa 2.7.4": wheel("v0.2.1", "2.7.4.post1", platform=PLAIN),
    "--fa 2.8.3.post1": None,
    "--torch 2.10": wheel("v0.10.0", label="cu128torch2.10"),
    "--torch 2.1": None,
    "--torch 2.1 --cuda 12.1": wheel("v0.0.4", "2.6.3", "cu121torch2.1", platform=PLAIN),
    "--cuda 12.7": None,
    "--cuda 12.7 --loose-cuda": wheel("v0.7.2", label="cu126torch2.8"),
    "--loose-cuda": wheel("v0.7.16"),
    "--python 3.14t": wheel("v0.9.0", abi="cp314t"),
    "--python 3.14": None,
    "--python 3.10 --glibc 2.17": wheel("v0.7.0", abi="cp310", platform="manylinux2014_x86_64"),
    "--python 3.14 --fa3": fa3("cu128torch2.8", release="v0.9.0"),
    "--python 3.14t --fa3": None,
    "--fa3 --sm 120": None,
    "--os-arch win_amd64": wheel("v0.9.0", platform="win_amd64"),
    ARM: wheel("v0.7.16", platform="manylinux_2_34_aarch64"),
    f"{ARM} --glibc 2.31": None,
}


def test_counts():
    index = read_index(str(INDEX), timeout=1)
    names = {wheel.build.file for wheel in index.wheels}
    assert (index.skipped, len(index.wheels), len(names)) == ((), 16, 13)


@pytest.mark.parametrize("resave", [False, True], ids=["as-published", "bom-crlf-%2B"])
def test_known_queries(find, tmp_path, resave):
    text = INDEX.read_text(encoding="utf-8")
    if resave:
        text = "\ufeff" + text.replace("+", "%2B").replace("\n", "\r\n")
    (tmp_path / "index.md").write_bytes(text.encode())
    results = {flags: find(tmp_path / "index.md", f"{QUERY} {flags} --json") for flags in ANSWERS}
    assert {flags: next(iter(r.matches), None) for flags, r in results.items()} == ANSWERS


def test_all_pins_the_linux_picks_that_have_a_digest(call, lock, tmp_path):
    releases = {}
    for each in read_index(str(INDEX), timeout=1).wheels:
        digest = f"sha256:{'0' * 64}" if each.release in ("v0.7.16", "v0.10.0") else None
        releases.setdefault(each.release, []).append({"name": each.build.file, "digest": digest})
    listed = [{"tag_name": tag, "assets": assets} for tag, assets in releases.items()]
    (tmp_path / "releases.json").write_text(json.dumps({"generatedAt": "", "releases": listed}))
    flags = ["--index", INDEX, "--releases", tmp_path / "releases.json", "--lock", lock]
    assert call(update.main, *flags, "--all").code == call(update.main, *flags, "--check").code == 0
    pinned = {
        f"{w['release']}/{w['file']}" for w in json.loads(lock.read_text())["wheels"].values()
    }
    assert pinned == {ANSWERS[""], ANSWERS[ARM], ANSWERS["--torch 2.10"]}
