import json
import shutil
import zipfile

import pytest

from attnix.build.package import file_digest
from attnix.build.verify import find_copies
from attnix.cli import main
from attnix.errors import AttnixError
from builder.projects import append, build, copy_template, refusal, write


@pytest.fixture
def installed(template, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    return shutil.copytree(template.package, tmp_path / "site/installed_kernel")


def verify(capfd, *arguments):
    capfd.readouterr()
    return main(["verify", *map(str, arguments)]), capfd.readouterr().out


def test_the_record(tiny):
    record = build(tiny, "--no-wheel", "--toolchain-id", "lock-1").record
    assert (record["format"], record["toolchain-lock"]) == (1, "lock-1")
    assert "-DCPU_KERNEL" in record["flags"]["compile cpu/answer.cpp"].split()
    assert record["tools"]["headers"].startswith("torch 2.")


def test_the_source_hash_is_that_of_earlier_releases(tiny):
    released = "6cc68d193b727213e6c0ce19b5d8bcae78248098b186e5b4e90ca5b58c3b0a40"
    assert build(tiny, "--no-wheel").record["source-sha256"] == released


def test_a_linked_folder_is_reported(installed, tmp_path, capfd):
    (installed / "extra").symlink_to(write(tmp_path / "elsewhere", {"__init__.py": ""}))
    code, out = verify(capfd, "installed_kernel")
    assert (code, out.split("\n  ")[1:]) == (1, ["extra/__init__.py was added\n"])


def test_every_form_of_an_untouched_build_passes(template, installed, capfd):
    write(installed, {"__pycache__/x.pyc": ""})
    project = template.root.parents[1]
    for target, count in [(template.root, 3), (template.wheel, 1), ("installed-kernel", 1)]:
        code, out = verify(capfd, target, "--source", project, "--against", template.root)
        assert (code, out.count(": ok\n")) == (0, count)
        assert template.record["source-sha256"] in out


def test_each_change_is_listed(installed, capfd):
    append(installed / "__init__.py", "#")
    (installed / "_ops.py").rename(installed / "extra.pyc")
    code, out = verify(capfd, "installed_kernel")
    assert code == 1
    assert out.split("\n  ")[1:] == [
        "__init__.py was changed",
        "_ops.py is missing",
        "extra.pyc was added\n",
    ]


def test_a_change_with_mended_digests_shows_against_the_real_build(template, installed, capfd):
    write(installed, {"__init__.py": "other"})
    metadata = template.metadata
    metadata["digest"]["files"]["__init__.py"] = file_digest(b"other")
    write(installed, {"metadata.json": json.dumps(metadata)})
    assert verify(capfd, installed)[0] == 0
    code, out = verify(capfd, installed, "--against", template.wheel)
    assert code == 1 and "__init__.py was changed, compared with" in out


def test_other_sources_and_other_builds(template, tiny, tmp_path, capfd):
    project = copy_template(tmp_path / "edited")
    append(project / "cuda/squared_relu.cu", "// not part of the CPU build\n")
    assert verify(capfd, template.package, "--source", project)[0] == 0
    append(project / "cpu/squared_relu.cpp", "// edited\n")
    code, out = verify(capfd, template.package, "--source", project)
    assert code == 1 and "was built from other sources" in out
    code, out = verify(capfd, template.package, "--against", build(tiny, "--no-wheel").root)
    assert code == 1 and "differs in source-sha256" in out


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.json", "{", "is damaged"),
        ("build-record.json", "[]", "is damaged"),
        ("build-record.json", '{"format": 2}', "format 2; upgrade attnix"),
    ],
)
def test_a_damaged_record(installed, capfd, name, text, message):
    assert message in refusal(capfd, "verify", write(installed, {name: text}))


def test_any_flipped_bit_in_a_wheel_is_harmless_or_one_line(tmp_path):
    wheel = tmp_path / "k-1-py3-none-any.whl"
    record = {"format": 1, "id": "", "backend": "", "source-sha256": ""}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("k/build-record.json", json.dumps(record))
        archive.writestr("k/metadata.json", '{"digest": {"files": {}}}')
    whole, intact = wheel.read_bytes(), find_copies(str(wheel))
    refusals = 0
    with wheel.open("r+b", buffering=0) as file:
        for bit in range(8 * len(whole)):
            file.seek(0)
            file.write((int.from_bytes(whole, "big") ^ 1 << bit).to_bytes(len(whole), "big"))
            try:
                assert find_copies(str(wheel)) == intact
            except AttnixError as error:
                assert "\n" not in str(error)
                refusals += 1
    assert refusals > 4 * len(whole)


def test_what_is_no_build(template, tmp_path, capfd):
    write(tmp_path, {"cut.whl": template.wheel.read_bytes()[:1000]})
    assert "not a whole wheel" in refusal(capfd, "verify", tmp_path / "cut.whl")
    assert "attnix did not build it" in refusal(capfd, "verify", "pytest")
    assert "neither a path nor installed" in refusal(capfd, "verify", "absent_kernel")
    assert "does not exist" in refusal(capfd, "verify", tmp_path / "absent")
