# The part of a build.toml that one backend uses, and the files that it names.
# The builder checks the manifest, so whatever looks wrong here is passed on to it.
src: backend:
let
  inherit (builtins) attrNames attrValues concatMap elem filter isAttrs isList isString;

  file = src + "/build.toml";
  manifest =
    if !builtins.pathExists file then
      throw "buildKernel: ${toString src} has no build.toml (a flake sees only files that git tracks)"
    else
      builtins.addErrorContext "while reading ${toString file}" (parse (import ../lib/read-text.nix file));
  # An older Nix hides that context, but prints the line above a call that fails.
  parse =
    text:
    # This error is in your build.toml. Correct the line that is shown above.
    builtins.fromTOML text;

  isOn = key: builtins.isBool (manifest.general.${key} or null) && manifest.general.${key};
  used = [ backend ] ++ (if isOn "bundle-cpu" then [ "cpu" ] else [ ]);
  unused = filter (name: !elem name used) [
    "cpu"
    "cuda"
    "rocm"
    "metal"
  ];
  isUnused =
    kernel:
    elem (kernel.backend or null) unused || elem (kernel.language or null) (map (name: "cpp-${name}") unused);

  all = if isAttrs (manifest.kernel or null) then manifest.kernel else { };
  kernels = removeAttrs all (filter (name: isUnused all.${name}) (attrNames all));
  # Other backends' sections keep their keys for the builder to check. Their lists are emptied, so
  # that an edit of one rebuilds nothing here.
  withoutLists = builtins.mapAttrs (_: value: if isList value then [ ] else value);
  checked = builtins.mapAttrs (_: kernel: if isUnused kernel then withoutLists kernel else kernel) all;

  strings = value: if isList value then filter isString value else [ ];
  sources = section: strings (section.src or null);
  name = if isString (manifest.general.name or null) then manifest.general.name else "kernel";
  dashedName = builtins.replaceStrings [ "_" ] [ "-" ] name;
  package = "torch-ext/${builtins.replaceStrings [ "-" ] [ "_" ] name}";
  versionFile = builtins.head (strings [ (manifest.general.version-file or null) "${package}/__init__.py" ]);
  files = concatMap sources ([ (manifest.torch or { }) ] ++ attrValues kernels) ++ [ "LICENSE" package versionFile ];

  depends = concatMap (kernel: strings (kernel.depends or null)) (attrValues kernels);
  cutlasses = filter isList (map (builtins.match "cutlass_([1-9][0-9]?)_([1-9]?[0-9])") depends);
  isNative = manifest ? torch && !isOn "universal";

  stated = import ../lib/read-version.nix (src + "/${versionFile}");
  counted = if builtins.isInt (manifest.general.version or null) then manifest.general.version else 1;

  hasTriton =
    path: kind:
    if kind == "directory" then
      let
        entries = builtins.readDir path;
      in
      builtins.any (entry: hasTriton (path + "/${entry}") entries.${entry}) (attrNames entries)
    else
      kind == "regular" && builtins.match ".*\\.py" (baseNameOf path) != null && namesTriton (builtins.readFile path);
  namesTriton = text: builtins.replaceStrings [ "import triton" "from triton" ] [ "" "" ] text != text;
in
{
  name = dashedName;
  version = if stated == null then toString counted else stated;
  license = manifest.general.license or null;
  inherit isNative package;
  repoId = if isString (manifest.general.hub.repo-id or null) then manifest.general.hub.repo-id else null;
  pythonDepends = concatMap (table: strings (table.python-depends or null)) [
    (manifest.general or { })
    (manifest.general.${backend} or { })
  ];
  # The loader lets a kernel import Triton without declaring it.
  importsTriton = builtins.pathExists (src + "/${package}/__init__.py") && hasTriton (src + "/${package}") "directory";
  usesFullApi = isNative && !isString (manifest.torch.stable-abi.${backend} or manifest.torch.stable-abi or null);
  # Such as [ 3 8 ], or null.
  cutlass = if cutlasses == [ ] then null else map builtins.fromJSON (builtins.head cutlasses);
  # The builder reads JSON too. Its errors name this file, so it keeps the name that users know.
  manifest = builtins.toFile "build.toml" (
    builtins.toJSON (if all == { } then manifest else manifest // { kernel = checked; })
  );
  src = import ../lib/select-files.nix "${dashedName}-source" src files;
}
