{
  description = "A PyTorch project with fast attention kernels";

  # Put attnix's address here, such as "git+file:///path/to/attnix".
  inputs.attnix.url = "flake:attnix";

  outputs =
    { self, attnix }:
    let
      lock = ./flash-attn.json;
      kernels = attnix.packages.x86_64-linux;
      wheels = attnix.lib.flashAttn { inherit lock; };
    in
    {
      devShells.x86_64-linux.default = attnix.lib.cudaShell {
        packages = [
          # Your GPU alone builds sooner: (kernels.paged-attention-cuda.override { archs = [ "8.9" ]; })
          kernels.paged-attention-cuda
          kernels.sageattention
          wheels.flash-attn
          wheels.flash-attn-3
        ];
      };

      apps.x86_64-linux = { inherit (attnix.apps.x86_64-linux) update-wheels; };

      # The same four in nixpkgs' Python sets, with this project's lock.
      overlays.default = final: prev: attnix.lib.makeOverlay { inherit lock; } final prev;
    };
}
