import hashlib
import pathlib
import subprocess
import tempfile

with tempfile.NamedTemporaryFile() as output:
    source = pathlib.Path(__file__).with_name("scale.cu")
    subprocess.run(["nvcc", "-cubin", "-arch=sm_90", source, "-o", output.name], check=True)
    print(hashlib.sha256(pathlib.Path(output.name).read_bytes()).hexdigest())
