# Torch's own wheel, at the oldest version that we support. nixpkgs' torch-bin counts as unfree.
pkgs:
pkgs.python313.pkgs.buildPythonPackage {
  pname = "torch";
  version = "2.10.0";
  format = "wheel";
  src = pkgs.fetchPypi {
    pname = "torch";
    version = "2.10.0-2";
    format = "wheel";
    dist = "cp313";
    python = "cp313";
    abi = "none";
    platform = "macosx_11_0_arm64";
    sha256 = "e521c9f030a3774ed770a9c011751fb47c4d12029a3d6522116e48431f2ff89e";
  };
  dependencies = with pkgs.python313.pkgs; [ filelock fsspec jinja2 networkx setuptools sympy typing-extensions ];
  dontStrip = true;
}
