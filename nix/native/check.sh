# shellcheck shell=bash disable=SC2154
export HOME=$NIX_BUILD_TOP PYTHONPATH=$kernels/python PYTHONDONTWRITEBYTECODE=1
cd "$src" || exit
pytest -p no:cacheprovider tests/ops --backend cpu
touch "$out"
