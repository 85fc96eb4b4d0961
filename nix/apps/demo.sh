# shellcheck shell=bash disable=SC1090,SC2154
source "$pythonOnHost"
source "$certificates"
PYTHONPATH=$kernels/python exec "$python" "$example" "$@"
