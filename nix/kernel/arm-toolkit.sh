# shellcheck shell=bash disable=SC2154
# NVIDIA's cross toolkit: nvcc for x86-64, and under targets/ the runtime for Arm servers.
target=$out/targets/sbsa-linux
mkdir -p "$out/bin" "$target/lib"

# nvcc takes its headers and libraries from beside its own file.
ln -s "$toolkit"/bin/* "$out/bin"
cp --remove-destination "$toolkit/bin/nvcc" "$out/bin"

# The headers and the device compiler's libraries are the same for every processor.
ln -s "$toolkit/targets/x86_64-linux/include" "$toolkit/nvvm" "$target"
python -m zipfile --extract "$runtime" runtime
cp runtime/nvidia/cuda_runtime/lib/libcudart_static.a "$target/lib"
