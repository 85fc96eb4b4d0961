/*
  A shell with CPU torch, pytest, gcc and the `attnix` command, where `kernel` is importable.

      kernelShell { kernel = packages.cpu; }
*/
{
  attnixCommand,
  compilers,
  mkShell,
  toolchains,
}:
{ kernel }:
mkShell (
  compilers.cpu.variables
  // {
    name = "${kernel.name}-shell";
    tools = [ attnixCommand toolchains.dev ] ++ compilers.cpu.tools;
    PYTHONPATH = "${kernel}/python";
  }
)
