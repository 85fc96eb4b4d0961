/*
  An overlay that adds our packages to every Python package set of nixpkgs. `lock` is the lock of
  flash-attn wheels.

      makeOverlay { lock = ./flash-attn.json; }
*/
{
  # The flake's packages, by the system that builds them.
  packagesFor,
}:
{
  lock ? ../locks/flash-attn.json,
}:
let
  # callPackage would fill an argument such as `src` with a package of that name.
  extension = python: previous: {
    paged-attention = python.callPackage (import ./paged-attention.nix packagesFor) {
      backend = null;
      archs = null;
    };
    sageattention = previous.sageattention or python.sageattention-attnix;
    sageattention-attnix = python.callPackage (import ./sageattention.nix packagesFor) {
      version = null;
      src = null;
    };
    flash-attn-bin = python.callPackage (import ./flash-attn.nix "flash_attn") { inherit lock; };
    flash-attn-3-bin = python.callPackage (import ./flash-attn.nix "flash_attn_3") { inherit lock; };
  };
in
_: previous: {
  pythonPackagesExtensions = (previous.pythonPackagesExtensions or [ ]) ++ [ extension ];
}
