"""A package with SageAttention's name and entry point, for the tests of its launch check."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="sageattention",
    version="0",
    packages=["sageattention"],
    ext_modules=[CUDAExtension("sageattention._kernels", ["kernels.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
