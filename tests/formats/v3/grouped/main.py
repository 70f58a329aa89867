import kbundle

kbundle.load("kernels.kbundle")["put001"](kbundle.empty(4, "int32"))
