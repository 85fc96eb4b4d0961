# shellcheck shell=bash disable=SC2154
# The headers in PyPI's nvidia-cutlass, laid out as in a checkout.
python -m zipfile --extract "$wheel" wheel
mkdir -p "$out/tools/util"
python -c 'import shutil, sys
for name in ("include", "tools/util/include"):
    shutil.copytree(f"wheel/cutlass_library/source/{name}", f"{sys.argv[1]}/{name}")' "$out"
