import kbundle

kernels = kbundle.load("probes.kbundle")
for n in (64, 1024, 16384):
    kernels["scale"](kbundle.empty(n), 2.0, n)
for columns in (32, 128):
    kernels["row"](kbundle.empty((2, columns)))
