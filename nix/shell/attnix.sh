# shellcheck shell=bash disable=SC2154
# A shell's `attnix` command, on whichever Python comes first, so that `doctor` sees its packages.
PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$source exec python -m attnix "$@"
