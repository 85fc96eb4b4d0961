/*
  The prebuilt flash-attn wheels that a lock pins.

  `lock` is a file written by `python python/update_wheels.py`, or its parsed contents.
  `flash-attn` and `flash-attn-3` are installed for the target in ../target.json, and `wheels` has
  the plain download of every locked wheel, whatever its target.
*/
{ installWheels }:
{
  lock ? ../locks/flash-attn.json,
}:
let
  target = builtins.fromJSON (builtins.readFile ../target.json);
  entries = import ./read-lock.nix lock;

  # Without `name`, Nix takes it from the URL and rejects its `%`.
  fetch =
    entry:
    import <nix/fetchurl.nix> {
      name = entry.file;
      inherit (entry) url hash;
    };

  install =
    name: package:
    let
      entry = import ./pick-wheel.nix { inherit lock package target; };
    in
    installWheels {
      name = "${name}-${entry.version}";
      wheels = [ (fetch entry) ];
      inherit (target) python;
    };
in
{
  flash-attn = install "flash-attn" "flash_attn";
  flash-attn-3 = install "flash-attn-3" "flash_attn_3";
  wheels = builtins.mapAttrs (_: fetch) entries;
}
