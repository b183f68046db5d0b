"""PyTorch's choice of int8 kernels. distnn has one set, which serves under every name."""

supported_engines = ["qnnpack", "onednn", "x86", "fbgemm"]
engine = "x86"
