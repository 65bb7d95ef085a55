"""+, -, * and / on vectors. Warp finds them by these names, so a module that uses the operators imports all four."""

from torchray_kernels.warp.lanes import lanewise

add = lanewise("x + y")
sub = lanewise("x - y")
mul = lanewise("x * y")
div = lanewise("x / y")
