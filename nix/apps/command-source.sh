# shellcheck shell=bash disable=SC2154
# The package as its wheel has it. With its own copy of the target, it looks for the lock of wheels
# under the working directory and not in the store. Links, as the sandbox lets cp copy no folder.
mkdir -p "$out/attnix/wheels"
for entry in "$code"/attnix/*; do
  [ "${entry##*/}" = wheels ] || ln -s "$entry" "$out/attnix"
done
ln -s "$code"/attnix/wheels/* "$out/attnix/wheels"
ln -s "$target" "$out/attnix/wheels/target.json"
