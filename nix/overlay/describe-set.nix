# What a Python package set runs on: the keys of ../target.json, and the backend of its torch.
{
  lib,
  python,
  stdenv,
  torch,
}:
let
  inherit (lib.versions) majorMinor;
  inherit (stdenv) hostPlatform;

  # torch-bin may lack `cudaSupport`, or claim it for a CPU wheel. Its wheel's address is the truth.
  label = builtins.match ".*(%2B|\\+)(cpu|cu([0-9]+)([0-9])|rocm)[^/]*\\.whl" (torch.src.url or "");
  labelled = builtins.elemAt label;
  runtime = lib.findFirst (input: input.pname or null == "cuda_cudart") null (torch.buildInputs or [ ]);

  backend =
    if hostPlatform.system == "aarch64-darwin" then
      "metal"
    else if label != null then
      (if labelled 2 == null then labelled 1 else "cuda")
    else if torch.rocmSupport or false then
      "rocm"
    else if torch.cudaSupport or (runtime != null) then
      "cuda"
    else
      "cpu";
  cuda =
    if label != null then
      "${labelled 2}.${labelled 3}"
    else
      torch.cudaPackages.cudaMajorMinorVersion or (if runtime == null then "unknown" else majorMinor runtime.version);
  isFreeThreaded = lib.hasSuffix "t" python.libPrefix;
in
{
  inherit backend;
  target = {
    python = python.pythonVersion + lib.optionalString isFreeThreaded "t";
    torch = majorMinor torch.version;
    cuda = if backend == "cuda" then cuda else null;
    platform = if hostPlatform.isLinux then "linux_${hostPlatform.parsed.cpu.name}" else hostPlatform.system;
    glibc = majorMinor stdenv.cc.libc.version;
    manylinux = false;
  };
}
