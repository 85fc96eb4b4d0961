# `nix develop .#cuda`: the CUDA environment on the host's driver, with `kernels` (from buildKernel)
# and `packages` (from buildExtension or installWheels) importable.
{
  attnixCommand,
  cuda,
  mkShell,
}:
{
  name,
  kernels,
  packages,
}:
mkShell (
  cuda.compiler.variables
  // {
    name = "attnix-${name}-shell";
    tools = [ attnixCommand cuda.python ] ++ cuda.compiler.tools;
    hooks = [ ./use-driver.sh ];
    attnixLinkDriver = ./link_driver.py;
    PYTHONPATH = builtins.concatStringsSep ":" (
      [ "${kernels}/python" ] ++ map (package: "${package}/${cuda.sitePackages}") packages
    );
  }
)
