# The flake's SageAttention, which has passed its checks. The last four arguments are its own.
packagesFor:
{
  buildPythonPackage,
  lib,
  python,
  stdenv,
  torch,
  triton,
  version,
  src,
  cudaArchList ? "9.0",
  doCheck ? true,
}:
let
  built = packagesFor.x86_64-linux.sageattention.override { inherit version src cudaArchList doCheck; };

  # From version 2 on it holds libraries, which fit the environment that they were built in alone.
  isCompiled = src != null || lib.versionAtLeast built.version "2";
  builtFor = builtins.fromJSON (builtins.readFile ../target.json);
  inherit (import ./describe-set.nix { inherit lib python stdenv torch; }) target;
  misfits = lib.concatStrings (
    lib.mapAttrsToList (
      key: title:
      lib.optionalString (target.${key} != builtFor.${key})
        "\n  it needs ${title} ${builtFor.${key}}, and the set has ${if target.${key} == null then "none" else target.${key}}"
    ) { python = "Python"; torch = "torch"; cuda = "CUDA"; }
  );
in
buildPythonPackage (
  import ./from-wheel.nix { inherit lib python; } built {
    pname = "sageattention";
    wheel =
      if isCompiled && misfits != "" then
        throw "sageattention is compiled, and does not fit this Python set:${misfits}\nUse such a set, or attnix's lib.cudaShell."
      else
        "${built}/dist/*.whl";
    # A second Triton beside torch's own would collide with it.
    dependencies = [
      torch
      (lib.findFirst (input: input.pname or null == "triton") triton (torch.propagatedBuildInputs or [ ]))
    ];
    # Triton writes its cache there.
    preInstall = "export HOME=$TMPDIR";
    # A compiled one needs the driver to be imported.
    pythonImportsCheck = lib.optional (!isCompiled) "sageattention";
    meta = { inherit (built.meta) platforms; };
  }
)
