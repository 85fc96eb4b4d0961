# shellcheck shell=bash disable=SC2086,SC2154
runHook preInstall
# Unquoted, since the name of a wheel that Nix builds is a pattern until then.
python -m zipfile --extract $wheel "$out/$sitePackages"
runHook postInstall
