# shellcheck shell=bash disable=SC2154
# -O drops SageAttention's assertion that its tensors are on a GPU.
TRITON_INTERPRET=1 python -O "$sageScripts/check_accuracy.py"
python "$sageScripts/check_launches.py" "$TORCH_CUDA_ARCH_LIST"
