# `nix flake check`.
{
  development,
  fetchPackage,
  readLock,
  runBash,
  toolchains,
}:
{ src, packages }:
let
  pytest =
    name: variables:
    runBash (
      development
      // {
        name = "attnix-${name}";
        script = ./pytest.sh;
        inherit src;
        kernels = packages.paged-attention-cpu;
      }
      // variables
    );
  output = backend: "${backend}=${packages."paged-attention-${backend}"}";
in
{
  lint = runBash {
    name = "attnix-lint";
    script = ./lint.sh;
    tools = with toolchains; [ dev lint ];
    inherit src;
    kernels = packages.paged-attention-cpu;
  };

  tests = pytest "tests" { marks = "not full and not host and not outputs"; };

  outputs = pytest "outputs" {
    marks = "outputs and not full and not host";
    ATTNIX_OUTPUTS = builtins.concatStringsSep ":" (map output [ "cpu" "cuda" "rocm" "metal" "cpu-aarch64" ]);
    ATTNIX_MACOS_TORCH = fetchPackage "wheels" (builtins.head (readLock "macos-torch").wheels);
  };
}
