# shellcheck shell=bash disable=SC1090,SC2154
source "$pythonOnHost"
PYTHONPATH=$kernels/python exec "$python" "$example" "$@"
