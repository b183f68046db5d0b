from distnn.ao.nn import intrinsic, quantized
