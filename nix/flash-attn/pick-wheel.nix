/*
  The wheel of `package` that `lock` pins for `target`, or an error that says what does not fit.

  The updater chooses, and records its answer beside each target. A lock that does not record this
  very target may still hold answers to others that fit it; the newest of those is taken.
*/
{
  lock,
  package,
  target,
}:
let
  inherit (builtins) concatStringsSep filter length;

  entries = import ./read-lock.nix lock;
  isFile = !builtins.isAttrs lock || lock ? outPath;
  data = if isFile then builtins.fromJSON (builtins.readFile lock) else lock;

  atMost = a: b: builtins.compareVersions a b <= 0;
  unless = fits: reason: if fits then [ ] else [ reason ];
  firstFive = xs: builtins.genList (builtins.elemAt xs) (if length xs < 5 then length xs else 5);

  # The wheels of those recorded targets that pass `test`.
  answers =
    test: map (recorded: entries.${recorded.wheel}) (filter test (filter isPinned data.targets or [ ]));
  isPinned = recorded: builtins.isString (recorded.wheel or null) && entries ? ${recorded.wheel};
  isLoose = recorded: recorded.loose_cuda or false && recorded.cuda or null == target.cuda;
  isTarget =
    recorded:
    builtins.all (key: recorded.${key} or null == target.${key}) [
      "python"
      "torch"
      "cuda"
      "platform"
      "glibc"
    ]
    && recorded.manylinux or false == target.manylinux
    && !(recorded ? fa || isLoose recorded);

  misfits =
    cuda: entry:
    (
      if entry.abi == "abi3" then
        unless (
          atMost entry.python target.python && builtins.match ".*t" target.python == null
        ) "is for Python ${entry.python} or newer, unless free-threaded"
      else
        unless (entry.python == target.python) "is for Python ${entry.python}"
    )
    ++ unless (entry.torch == target.torch) "is for torch ${entry.torch}"
    ++ unless (entry.cuda or null == cuda) (
      if entry ? cuda then "is for CUDA ${entry.cuda}" else "is for ROCm"
    )
    ++ unless (entry.platform == target.platform) "is for ${entry.platform}"
    ++ (
      if entry ? glibc then
        unless (atMost entry.glibc target.glibc) "needs glibc ${entry.glibc}"
      else
        unless (!target.manylinux) "is not a manylinux wheel"
    );
  fitsWith = cuda: entry: entry.package == package && misfits cuda entry == [ ];

  # Nix puts a version before its release only if it is marked "pre".
  sortable = builtins.replaceStrings [ ".dev" "a" "b" "rc" ] [ "pre0." "pre1." "pre2." "pre3." ];
  newestFirst = builtins.sort (
    a: b:
    if a.version == b.version then
      !atMost a.release b.release
    else
      !atMost (sortable a.version) (sortable b.version)
  );

  locked = filter (entry: entry.package == package) (builtins.attrValues entries);
  picks =
    filter (fitsWith target.cuda) (answers isTarget)
    ++ newestFirst (filter (fitsWith target.cuda) locked)
    ++ newestFirst (filter (entry: fitsWith entry.cuda or target.cuda entry) (answers isLoose));

  why = misfits target.cuda;
  reasons =
    if locked == [ ] then
      [ "the lock has no ${package} wheel" ]
    else
      map (entry: "${entry.file} ${concatStringsSep ", " (why entry)}") (
        firstFive (builtins.sort (a: b: length (why a) < length (why b)) locked)
      );
  flags = [
    "--python ${target.python} --torch ${target.torch} --cuda ${target.cuda}"
    "--os-arch ${target.platform} --glibc ${target.glibc}"
  ]
  ++ unless (package != "flash_attn_3") "--fa3";
in
if target.cuda == null then
  throw "no ${package} wheel fits torch ${target.torch} without CUDA, and none can be pinned for it; use a torch that is built for CUDA"
else if picks != [ ] then
  builtins.head picks
else
  throw ''
    no locked ${package} wheel fits Python ${target.python}, torch ${target.torch}, CUDA ${target.cuda}, ${target.platform}, glibc ${target.glibc}:
      ${concatStringsSep "\n  " reasons}
    Pin one in a clone of attnix, adding `--lock PATH` for your own lock:
      nix run .#update-wheels -- ${toString flags}''
