# `nix run`: a real model decoding through `kernels`.
{ toolchains, writeProgram }:
kernels:
let
  program = writeProgram {
    name = "attnix-generate";
    script = ./demo.sh;
    variables = {
      inherit kernels;
      python = "${toolchains.runtime}/bin/python";
      pythonOnHost = ../shell/python-on-host.sh;
      example = "${import ../select-files.nix "attnix-examples" ../../examples [ "generate.py" ]}/generate.py";
    };
  };
in
{
  type = "app";
  program = "${program}/bin/attnix-generate";
}
