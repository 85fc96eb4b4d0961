# One wheel serves every Python and torch. The backend follows how the set's torch was built.
packagesFor:
{
  buildPythonPackage,
  lib,
  python,
  stdenv,
  torch,
  # cpu, cuda, rocm or metal; null follows torch.
  backend,
  # An arch list; null is the manifest's.
  archs,
}:
let
  host = stdenv.hostPlatform.system;
  chosen = if backend == null then (import ./describe-set.nix { inherit lib python stdenv torch; }).backend else backend;
  backends = {
    x86_64-linux = [ "cpu" "cuda" "rocm" ];
    aarch64-linux = [ "cpu" "cuda" ];
    aarch64-darwin = [ "cpu" "metal" ];
  };

  # Only x86-64 has a locked nvcc.
  isCross = host == "aarch64-linux" && (chosen == "cuda" || stdenv.buildPlatform.system == "x86_64-linux");
  built =
    if !backends ? ${host} then
      throw "paged-attention has no Nix build for ${host}; use `pip install .`"
    else if !builtins.elem chosen backends.${host} then
      throw "paged-attention: on ${host}, backend must be ${lib.concatStringsSep " or " backends.${host}}, got ${builtins.toJSON chosen}"
    else if archs != null && !builtins.elem chosen [ "cuda" "rocm" ] then
      throw "paged-attention: the ${chosen} backend has no archs; leave them out, or set backend"
    else if lib.versionOlder torch.version "2.10" then
      throw "paged-attention needs torch 2.10 or newer, but this Python set has ${torch.version}; use a newer nixpkgs"
    else if isCross then
      packagesFor.x86_64-linux."paged-attention-${chosen}-aarch64"
    else
      packagesFor.${host}."paged-attention-${chosen}";
  kernels = if archs == null then built else built.override { inherit archs; };
in
buildPythonPackage (
  import ./from-wheel.nix { inherit lib python; } packagesFor.x86_64-linux.paged-attention-cpu {
    pname = "paged-attention";
    wheel = "${kernels}/dist/*.whl";
    dependencies = [ torch ];
    pythonImportsCheck = [ "paged_attention" ];
    passthru = { inherit kernels; backend = chosen; };
    meta = {
      description = "Fast attention kernels for PyTorch";
      platforms = builtins.attrNames backends;
    };
  }
)
