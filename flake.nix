{
  description = "Fast attention kernels for PyTorch that build in minutes, bit for bit";

  # For the Mac alone. Under the name `nixpkgs`, `nix develop` would fetch it on Linux too.
  inputs.nixpkgs-darwin.url = "github:NixOS/nixpkgs/ec1a11210589d294f0ac99d3290a27e6c73dfa1d";

  outputs =
    { self, nixpkgs-darwin }:
    let
      attnix = import ./nix;
      flashAttn = attnix.flashAttn { };
      pagedAttention = args: attnix.buildKernel ({ src = ./.; } // args);

      packages = rec {
        default = paged-attention-cpu;
        paged-attention-cpu = pagedAttention { backend = "cpu"; };
        paged-attention-cuda = pagedAttention { backend = "cuda"; };
        paged-attention-cuda-sm90 = pagedAttention {
          backend = "cuda";
          archs = [ "9.0" ];
        };
        paged-attention-rocm = pagedAttention { backend = "rocm"; };
        paged-attention-metal = pagedAttention { backend = "metal"; };
        inherit (attnix) sageattention;
        inherit (flashAttn) flash-attn flash-attn-3;
      };

      cudaShell =
        name: more:
        attnix.cudaShell {
          inherit name;
          kernels = packages.paged-attention-cuda;
          packages = [ packages.sageattention ] ++ more;
        };

      darwin = import ./nix/darwin.nix {
        pkgs = nixpkgs-darwin.legacyPackages.aarch64-darwin;
        src = self;
      };
      # An older `flake check` evaluates every system's shells, and would fetch nixpkgs on Linux.
      skipsOtherSystems = builtins.compareVersions builtins.nixVersion "2.18" >= 0;
    in
    {
      packages.x86_64-linux = packages;
      apps.x86_64-linux.default = attnix.demo packages.paged-attention-cpu;
      devShells = {
        x86_64-linux = {
          default = attnix.devShell self;
          cuda = cudaShell "cuda" [ ];
          flash-attn = cudaShell "flash-attn" (with flashAttn; [ flash-attn flash-attn-3 ]);
        };
      } // (if skipsOtherSystems then { aarch64-darwin.default = darwin.shell; } else { });
      checks.x86_64-linux = attnix.checks {
        src = self;
        inherit packages;
      };

      legacyPackages = {
        aarch64-darwin = darwin;
        x86_64-linux = {
          flashAttnWheels = flashAttn.wheels;
          inherit (attnix) toolchains;
          # ./nixw offers this to `nix develop` in place of nixpkgs'.
          bashInteractive = attnix.toolchains.shell;
        };
      };

      lib = { inherit (attnix) buildExtension buildKernel flashAttn kernelShell testKernel; };
      overlays.default =
        final: prev:
        import ./nix/overlay.nix {
          inherit (self.packages) x86_64-linux;
          inherit (self.legacyPackages) aarch64-darwin;
        } final prev;
      templates.default = {
        path = ./templates/kernel;
        description = "A CPU and a CUDA kernel for PyTorch, with a test";
      };
    };
}
