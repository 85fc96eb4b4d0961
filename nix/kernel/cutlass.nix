# The locked CUTLASS nearest to a version such as [ 3 9 ], within its major version.
{
  fetchPackage,
  readLock,
  runBash,
  toolchains,
}:
wanted:
let
  fromPyPI =
    name:
    runBash {
      name = "attnix-${name}";
      script = ./cutlass.sh;
      tools = [ toolchains.builder ];
      wheel = fetchPackage "wheels" (builtins.head (readLock name).wheels);
      PYTHONDONTWRITEBYTECODE = 1;
    };
  # Newest first, which wins a tie.
  locked = [
    { major = 4; minor = 3; folder = toolchains.cutlass-4-3; }
    { major = 4; minor = 2; folder = fromPyPI "cutlass-4-2"; }
    { major = 3; minor = 8; folder = toolchains.cutlass; }
    { major = 3; minor = 6; folder = fromPyPI "cutlass-3-6"; }
  ];

  major = builtins.head wanted;
  minor = builtins.elemAt wanted 1;
  distance = copy: (copy.minor - minor) * (copy.minor - minor);
  nearest = builtins.sort (a: b: distance a < distance b) (builtins.filter (copy: copy.major == major) locked);
in
if nearest == [ ] then
  throw "buildKernel: build.toml depends on CUTLASS ${toString major}.${toString minor}, and no ${toString major}.x is locked; pass your own copy as `cutlass`"
else
  (builtins.head nearest).folder
