# The arguments with which buildPythonPackage unpacks a wheel as it is. `package` describes it.
{ lib, python }:
package: arguments:
{
  inherit (package) version;
  inherit (python) sitePackages;
  format = "other";
  dontUnpack = true;
  installPhase = builtins.readFile ./install.sh;
  # Torch has loaded all that the libraries need, and ours must stay equal to their build record.
  dontStrip = true;
  dontPatchELF = true;
}
// arguments
// {
  meta =
    builtins.intersectAttrs { description = null; homepage = null; } package.meta
    // lib.optionalAttrs (package.meta ? license) { license = lib.getLicenseFromSpdxId package.meta.license.spdxId; }
    // arguments.meta or { };
}
