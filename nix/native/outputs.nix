# Each kind of flake output, for the systems that build with nixpkgs.
{
  # nixpkgs' `legacyPackages`.
  pkgsFor,
  src,
  nixVersion ? builtins.nixVersion,
}:
let
  native = builtins.mapAttrs (system: _: import ./. { inherit src system; pkgs = pkgsFor.${system}; }) {
    aarch64-darwin = null;
    aarch64-linux = null;
  };
  each = choose: builtins.mapAttrs (_: choose) native;

  # An older `flake check` evaluates every system's outputs, and would fetch nixpkgs on x86-64.
  skipsOtherSystems = builtins.compareVersions nixVersion "2.18" >= 0;
  ifSkipped = choose: if skipsOtherSystems then each choose else { };
  # Without a check, it would pass there.
  refusal =
    system:
    derivation {
      name = "attnix-needs-newer-nix";
      inherit system;
      builder = "/bin/sh";
      args = [ "-c" "echo 'error: on ${system}, nix flake check needs Nix 2.18; with this one, run: nix build .#tests' >&2; exit 1" ];
    };
in
{
  legacyPackages = each (outputs: outputs.packages // { inherit (outputs) shell tests; });
  packages = ifSkipped (outputs: outputs.packages);
  devShells = ifSkipped (outputs: { default = outputs.shell; });
  checks = builtins.mapAttrs (system: outputs: {
    tests = if skipsOtherSystems then outputs.tests else refusal system;
  }) native;
}
