# The wheel of `package` that the lock pins for the set's Python, torch and CUDA.
package:
{
  buildPythonPackage,
  einops,
  lib,
  python,
  stdenv,
  torch,
  lock,
}:
let
  inherit (import ./describe-set.nix { inherit lib python stdenv torch; }) target;
  # A wheel that does not fit fails only once it is used, so `.override` can still name another lock.
  wheel = import ../flash-attn/wheel.nix package (import ../flash-attn/pick-wheel.nix { inherit lock package target; });
  isThird = package == "flash_attn_3";
in
buildPythonPackage (
  import ./from-wheel.nix { inherit lib python; } wheel {
    pname = if isThird then "flash-attn-3" else "flash-attn";
    inherit wheel;
    dependencies = [ einops torch ];
    # This is where an `undefined symbol` shows.
    pythonImportsCheck = [ (if isThird then "flash_attn_interface" else "flash_attn") ];
    meta = {
      platforms = [ "x86_64-linux" "aarch64-linux" ];
      sourceProvenance = [ lib.sourceTypes.binaryNativeCode ];
    };
  }
)
