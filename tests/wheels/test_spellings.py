import doctest
import importlib

import pytest

from attnix.wheels import spellings

SPELLINGS = [
    ("python", "3.12", "3.12|3.12.7|cp312|312|CP312|py3.12|Python 3.12.7|3.12.0rc1| 3.12 |'3.12'"),
    ("python", "3.14t", "3.14t|cp314t|3.14.0t|python3.14t"),
    ("python", "3.9", "3.9|39|cp39"),
    ("cuda", "CUDA 12.8", "12.8|12.8.1|128|cu128|CU128|cuda12.8|CUDA 12.8|V12.8.93|+cu128"),
    ("cuda", "CUDA 13.0", "13.0|130|cu130"),
    ("rocm", "ROCm 7.2", "7.2|7.2.1|rocm7.2|7.2.26015-fc0010cf6a"),
    ("glibc", "2.28", "2.28|2_28|manylinux_2_28|glibc 2.28|2.28-0ubuntu1"),
    ("sm", "90", "90|9.0|sm90|SM_90|sm_90a|9.0a|9.0+PTX"),
    ("sm", "120", "120|12.0|sm_120"),
    ("flash_attn", "2.7.4.post1", "2.7.4.post1|v2.7.4post1|2.7.4.POST1+cu124torch2.4"),
    ("platform", "linux_aarch64", "linux_aarch64|Linux-AArch64|linux_arm64|aarch64-linux"),
]
REFUSED = {
    "python": "3|12|2.7|banana||3.12x|3,12|3.\N{FULLWIDTH DIGIT ONE}2",
    "torch": "2|28|210|2.8 cu128|latest|2,8",
    "cuda": "12|cu12|13|12.|12080|12,8|cpu|-1",
    "rocm": "7|72",
    "glibc": "2|228|3.0",
    "sm": "9|12|0|H100",
    "flash_attn": "2|3|latest|1!2.8",
    "platform": "linux|macosx_arm64",
}


@pytest.mark.parametrize(("kind", "meaning", "texts"), SPELLINGS)
def test_spellings_of_one_version_agree(kind, meaning, texts):
    parse = getattr(spellings, f"parse_{kind}")
    assert {text: str(parse(text)) for text in texts.split("|")} == dict.fromkeys(
        texts.split("|"), meaning
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2.10", ("2.10", "None", False, False)),
        ("torch==2.8.0", ("2.8", "None", False, False)),
        ("2.8.0+cu128", ("2.8", "CUDA 12.8", False, False)),
        ("2.9.1+rocm6.4", ("2.9", "ROCm 6.4", False, False)),
        ("2.13.0+cpu", ("2.13", "None", True, False)),
        ("2.9.0.dev20250801+cu129", ("2.9", "CUDA 12.9", False, True)),
        ("2.8.0a0+5228986c39.nv25.06", ("2.8", "None", False, True)),
    ],
)
def test_torch_versions(text, expected):
    version, toolkit, *traits = spellings.parse_torch(text)
    assert (str(version), str(toolkit), *traits) == expected


@pytest.mark.parametrize("kind", REFUSED)
def test_ambiguous_text_is_refused_with_examples(kind):
    for text in REFUSED[kind].split("|"):
        with pytest.raises(ValueError, match=r"such as|one of"):
            getattr(spellings, f"parse_{kind}")(text)


@pytest.mark.parametrize(
    "module", ["wheels.spellings", "wheels.wheel", "doctor.libraries", "probes.interpreter"]
)
def test_docstring_examples(module):
    result = doctest.testmod(importlib.import_module(f"attnix.{module}"))
    assert result.attempted and not result.failed
