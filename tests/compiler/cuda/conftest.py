from tests.compiler.cuda import bench as _bench

bench = _bench.bench
