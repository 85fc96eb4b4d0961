# shellcheck shell=bash
# What a locked Python needs outside the sandbox.

# Packages in ~/.local were built for the host's Python and glibc.
export PYTHONNOUSERSITE=1
unset PYTHONHOME

# Root would write bytecode into the store, and without any, importing torch takes seconds.
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/attnix/bytecode}
unset PYTHONDONTWRITEBYTECODE
