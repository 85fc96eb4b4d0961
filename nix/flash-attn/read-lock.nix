# The wheels of a flash-attn lock, by name. Each is checked when it is first used.
lock:
let
  isFile = !builtins.isAttrs lock || lock ? outPath;
  data = if isFile then builtins.fromJSON (builtins.readFile lock) else lock;
  origin = if isFile then toString lock else "the flash-attn lock";

  fields = [
    "abi"
    "file"
    "hash"
    "package"
    "platform"
    "python"
    "release"
    "torch"
    "url"
    "version"
  ];

  check =
    name: entry:
    let
      missing = builtins.filter (field: !builtins.isString (entry.${field} or null)) fields;
      fail = why: throw "${origin}: ${name} ${why}; restore the lock, or delete and regenerate it";
    in
    if missing != [ ] then
      fail "has no ${builtins.head missing}"
    else if builtins.match "sha256-[A-Za-z0-9+/]{43}=" entry.hash == null then
      fail "has a hash that is not an SRI SHA-256"
    else
      entry;
in
if !(data ? version && builtins.isAttrs (data.wheels or null)) then
  throw "${origin} is not a flash-attn lock; write one with `nix run .#update-wheels -- --lock PATH`"
else if data.version != 1 then
  throw "${origin} has format version ${builtins.toJSON data.version}, and this attnix reads version 1; update attnix"
else
  builtins.mapAttrs check data.wheels
