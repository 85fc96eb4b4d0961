/*
  Imports a result of buildKernel in the sandbox, and runs pytest on `tests` with it.

      testKernel { kernel = packages.cpu; tests = ./tests; }
*/
{
  cuda,
  runBash,
  toolchains,
}:
{
  kernel,
  # Without any, the import is the test.
  tests ? null,
}:
let
  # A library for CUDA loads in a CUDA torch, and needs no GPU for that.
  loadsOn = kernel.loadsOn or "cpu";
  isCuda = loadsOn == "cuda";
in
if loadsOn == null && tests == null then
  throw "testKernel: ${kernel.name} cannot be imported on this system, and there are no tests"
else
  runBash {
    name = "${kernel.name}-tests";
    script = ./test.sh;
    tools = [ (if isCuda then cuda.python else toolchains.dev) ];
    driver = if isCuda then "${cuda.compiler.variables.CUDA_HOME}/lib64/stubs/libcuda.so" else "";
    importer = if loadsOn == null then "" else ./import_kernel.py;
    PYTHONPATH = "${kernel}/python";
    inherit kernel tests;
  }
