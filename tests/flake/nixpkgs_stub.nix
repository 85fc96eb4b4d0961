# A stand-in for nixpkgs. Its Python sets do what those of ekala-project/corepkgs, a fork with the
# same machinery, were seen to do, and its torches have the attributes of nixpkgs' own.
{
  system ? "x86_64-linux",
  buildSystem ? system,
  overlay ? _: _: { },
  pythonVersion ? "3.12",
  libPrefix ? "python${pythonVersion}",
  # The set's first extension.
  changes ? _: _: { },
}:
let
  inherit (builtins) compareVersions concatStringsSep elemAt filter;
  lib = {
    inherit concatStringsSep;
    concatStrings = concatStringsSep "";
    findFirst = test: default: list: builtins.head (filter test list ++ [ default ]);
    getLicenseFromSpdxId = spdxId: { inherit spdxId; free = true; };
    hasSuffix = suffix: text: builtins.match ".*${suffix}" text != null;
    mapAttrsToList = function: set: builtins.attrValues (builtins.mapAttrs function set);
    optional = test: item: if test then [ item ] else [ ];
    optionalAttrs = test: set: if test then set else { };
    optionalString = test: text: if test then text else "";
    sourceTypes.binaryNativeCode = "binary";
    toShellVars = set: concatStringsSep "\n" (lib.mapAttrsToList (name: value: "${name}='${value}'") set);
    versionAtLeast = a: b: compareVersions a b >= 0;
    versionOlder = a: b: compareVersions a b < 0;
    versions.majorMinor = text: elemAt (builtins.match "([0-9]+\\.[0-9]+).*" text) 0;
  };

  stdenv = {
    hostPlatform = {
      inherit system;
      isLinux = lib.hasSuffix "linux" system;
      parsed.cpu.name = elemAt (builtins.split "-" system) 0;
    };
    buildPlatform.system = buildSystem;
    cc = { outPath = "cc"; libc.version = "2.40"; };
  };

  interpreter = {
    inherit libPrefix pythonVersion;
    sitePackages = "lib/${libPrefix}/site-packages";
  };
  # mkDerivation reads the description as soon as the package itself is looked at.
  buildPythonPackage =
    arguments:
    builtins.seq (arguments.meta.description or null) (
      arguments
      // arguments.passthru or { }
      // {
        pythonModule = interpreter;
        propagatedBuildInputs = arguments.dependencies or [ ];
      }
    );
  plain = pname: more: buildPythonPackage ({ inherit pname; version = "1"; } // more);

  others = [
    "einops" "filelock" "fsspec" "hatchling" "jinja2" "networkx" "numpy" "packaging" "pytest"
    "pyelftools" "pytest-xdist" "setuptools" "sympy" "triton" "typing-extensions"
  ];

  base =
    set:
    builtins.listToAttrs (map (name: { inherit name; value = plain name { }; }) others)
    // {
      inherit buildPythonPackage lib stdenv;
      python = interpreter;
      flash-attn = plain "nixpkgs' flash-attn" { };
      # Built from source, it has these attributes whether it uses CUDA or not.
      torch = plain "torch" {
        version = "2.13.0";
        outPath = "torch";
        cudaSupport = false;
        rocmSupport = false;
        cudaPackages.cudaMajorMinorVersion = "13.0";
        src = { };
      };
      torch-bin = plain "torch" {
        version = "2.13.0";
        src.url = "https://example.invalid/cu130/torch-2.13.0%2Bcu130-cp312-cp312-manylinux_2_28_x86_64.whl";
        buildInputs = [ { pname = "cuda_cudart"; version = "12.9.79"; } ];
        dependencies = [ (plain "triton" { version = "its own"; }) ];
      };
      callPackage =
        function: given:
        function (builtins.intersectAttrs (builtins.functionArgs function) (pkgs // set) // given)
        // {
          override = more: set.callPackage function (given // more);
        };
    };
  extensions = (overlay pkgs { pythonPackagesExtensions = [ changes ]; }).pythonPackagesExtensions or [ ];
  set = builtins.foldl' (previous: extension: previous // extension set previous) (base set) extensions;

  python = interpreter // {
    pkgs = set;
    withPackages = choose: {
      outPath = "python";
      modules = map (module: module.pname) (filter (module: module.pythonModule or null == interpreter) (choose set));
    };
  };
  runCommand = name: variables: script: variables // { inherit name script system; outPath = name; };
  pkgs = {
    inherit lib runCommand stdenv;
    src = throw "a package of this name was removed";
    ninja = "ninja";
    fetchPypi = builtins.toJSON;
    mkShell = arguments: arguments;
    runCommandCC = runCommand;
    writeShellScriptBin = name: runCommand name { };
    python3 = python;
    python313 = python // { pkgs = set // { buildPythonPackage = arguments: builtins.deepSeq arguments "torch"; }; };
  };
in
pkgs
