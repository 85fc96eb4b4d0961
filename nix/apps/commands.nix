# The `attnix` command, and two of its subcommands under their own names.
{
  # Has `packaging`, hatchling and pyelftools.
  python,
  # null if that Python has it.
  ninja ? null,
  runBash,
  writeProgram,
}:
let
  package =
    name: description:
    { python }:
    import ../as-package.nix
      {
        pname = name;
        version = import ../read-version.nix ../../python/attnix/__init__.py;
        inherit description;
        license = "Apache-2.0";
        meta.mainProgram = name;
      }
      (writeProgram {
        inherit name;
        script = ./command.sh;
        variables = {
          python = "${python}/bin/python";
          source = import ./command-source.nix runBash;
          morePath = if ninja == null then "" else ":${ninja}/bin";
          certificates = ../shell/certificates.sh;
          subcommand = if name == "attnix" then "" else name;
        };
      });
in
builtins.mapAttrs (name: description: import ../overridable.nix (package name description) { inherit python; }) {
  attnix = "Build and verify kernels, find and pin flash-attn wheels, and examine an environment";
  find-wheel = "Find the prebuilt flash-attn wheel that fits your Python";
  update-wheels = "Pin prebuilt flash-attn wheels for Nix";
}
