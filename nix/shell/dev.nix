# `nix develop`: every compiler, CPU torch, the linters, and paged_attention built from the checkout.
{
  attnixCommand,
  development,
  mkShell,
  toolchains,
  writeProgram,
}:
src:
let
  rebuild = writeProgram {
    name = "rebuild";
    script = ./rebuild.sh;
    variables.python = "${toolchains.dev}/bin/python";
  };
in
mkShell (
  development
  // {
    name = "attnix-develop";
    tools = [ rebuild attnixCommand ] ++ development.tools;
    hooks = [ ./checkout.sh ];
    attnixFlakeSource = src;
  }
)
