# As ./compilers.nix, for the backends that are cross-built for aarch64-linux.
{
  fetchPackage,
  readLock,
  runBash,
  toolchains,
}:
let
  inherit (toolchains) arm builder nvcc;
  CXX = "${arm}/bin/aarch64-conda-linux-gnu-g++";

  runtime = readLock "arm-cudart";
  toolkit = runBash {
    name = "attnix-arm-toolkit";
    script = ./arm-toolkit.sh;
    tools = [ builder ];
    toolkit = nvcc;
    runtime = fetchPackage "wheels" (builtins.head runtime.wheels);
    PYTHONDONTWRITEBYTECODE = 1;
  };
in
{
  cpu = {
    tools = [ arm ];
    variables = { inherit CXX; };
  };
  cuda = {
    tools = [
      arm
      (toolkit // { lock = [ nvcc.lock runtime ]; })
    ];
    variables = {
      inherit CXX;
      CUDA_HOME = "${toolkit}";
    };
  };
}
