/*
  A shell with the locked CUDA torch on the host's driver, where `packages` are importable. They
  come from buildKernel, buildExtension or flashAttn.

      cudaShell { packages = [ paged-attention-cuda flash-attn ]; }
*/
{
  attnixCommand,
  cuda,
  mkShell,
}:
{
  packages,
  name ? "cuda",
  # Further packages whose bin/ goes on PATH.
  tools ? [ ],
}:
mkShell (
  cuda.compiler.variables
  // {
    name = "attnix-${name}-shell";
    tools = [ attnixCommand cuda.python ] ++ cuda.compiler.tools ++ tools;
    hooks = [ ./use-driver.sh ];
    attnixLinkDriver = ./link_driver.py;
    PYTHONPATH = builtins.concatStringsSep ":" (map (package: "${package}/${package.sitePackages or "python"}") packages);
  }
)
