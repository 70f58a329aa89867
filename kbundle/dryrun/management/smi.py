"""nvidia-smi for a dry run. It reads the same variable as nvml.c, and gives the same answers.

Libraries run it as they are imported, so it imports neither kbundle nor anything else that is slow.
"""

import os
import sys

Gpu = dict[str, str]
"""The value of each field of `--query-gpu`."""

_FLAGS = {"-L", "--list-gpus", "--version"}
_VALUED = {"-i", "--id", "--query-gpu", "--format"}
_UNITS = {"memory": "MiB", "clocks": "MHz", "utilization": "%", "power": "W", "fan": "%"}
_ABSENT = "[N/A]"
_ALIASES = {
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "gpu_bus_id": "pci.bus_id",
    "gpu_serial": "serial",
    "clocks.gr": "clocks.current.graphics",
    "clocks.sm": "clocks.current.sm",
    "clocks.mem": "clocks.current.memory",
    "clocks.max.gr": "clocks.max.graphics",
    "clocks.max.mem": "clocks.max.memory",
}


class Refusal(Exception):
    pass


def answer(words: list[str], description: str) -> list[str]:
    options = _options(words)
    driver, cuda_version, count, _nvlinks, _has_peer_access, *card = description.split(" ", 10)
    cuda = f"{int(cuda_version) // 1000}.{int(cuda_version) % 1000 // 10}"
    gpus = [
        {"driver_version": driver, "count": count, **_gpu(index, *card)}
        for index in range(int(count))
    ]
    if (ids := options.get("-i", options.get("--id"))) is not None:
        gpus = [_find(gpus, wanted) for wanted in ids.split(",")]
    if "--version" in options:
        return [
            f"NVIDIA-SMI version  : {driver}",
            f"NVML version        : {driver}",
            f"DRIVER version      : {driver}",
            f"CUDA Version        : {cuda}",
        ]
    if "-L" in options or "--list-gpus" in options:
        return ["GPU {index}: {name} (UUID: {uuid})".format_map(gpu) for gpu in gpus]
    if "--query-gpu" in options or "--format" in options:
        return _query(gpus, options.get("--query-gpu", ""), options.get("--format", ""))
    return [
        f"NVIDIA-SMI {driver}    Driver Version: {driver}    CUDA Version: {cuda}",
        *_table(gpus),
    ]


def _options(words: list[str]) -> dict[str, str]:
    options, rest = {}, iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word not in _FLAGS and name not in _VALUED:
            raise Refusal(f"has no option {name}. It has -L, -i, --query-gpu and --version.")
        if name in _VALUED and not (value := value if equals else next(rest, "")):
            raise Refusal(f"needs a value for {name}.")
        options[name] = value
    return options


def _gpu(index: int, sm: str, mib: str, mhz: str, memory_mhz: str, _bus: str, name: str) -> Gpu:
    clocks = {"graphics": mhz, "sm": mhz, "memory": memory_mhz}
    absent = "serial vbios_version persistence_mode temperature.gpu temperature.memory fan.speed"
    return {
        "index": str(index),
        "name": name,
        "uuid": f"GPU-6b62756e-646c-652d-6472-792d72756e{index:02x}",
        "pci.bus_id": f"00000000:{index + 1:02X}:00.0",
        "pci.domain": "0x0000",
        "pci.bus": f"0x{index + 1:02X}",
        "pci.device": "0x00",
        "compute_cap": f"{sm[:-1]}.{sm[-1]}",
        "compute_mode": "Default",
        "pstate": "P0",
        "power.draw": "0.00",
        "power.limit": _ABSENT,
        **dict.fromkeys(["memory.total", "memory.free"], mib),
        **dict.fromkeys(["memory.used", "memory.reserved"], "0"),
        **dict.fromkeys(["utilization.gpu", "utilization.memory"], "0"),
        **dict.fromkeys(["mig.mode.current", "mig.mode.pending"], "Disabled"),
        **dict.fromkeys(["display_active", "display_mode"], "Disabled"),
        **dict.fromkeys(absent.split(), _ABSENT),
        **{f"clocks.{when}.{of}": clocks[of] for when in ("current", "max") for of in clocks},
    }


def _find(gpus: list[Gpu], wanted: str) -> Gpu:
    for gpu in gpus:
        address = gpu["pci.bus_id"]  # Its domain may have eight digits, four or none.
        names = gpu["index"], gpu["uuid"], address, address[4:], address[9:]
        if wanted.lower() in map(str.lower, names):
            return gpu
    raise Refusal(f"has no GPU {wanted}. The workload's `gpus` is {len(gpus)}.")


def _query(gpus: list[Gpu], query: str, form: str) -> list[str]:
    style = {word.strip() for word in form.split(",")}
    if not query or style - {"noheader", "nounits"} != {"csv"}:
        raise Refusal("takes --query-gpu=FIELDS with --format=csv[,noheader][,nounits].")
    fields = [_ALIASES.get(field, field) for field in map(str.strip, query.split(","))]
    if unknown := [field for field in fields if field not in gpus[0]]:
        raise Refusal(f"has no field {unknown[0]!r} for --query-gpu.")
    units = {field: _UNITS.get(field.partition(".")[0]) for field in fields}

    def cell(gpu: Gpu, field: str) -> str:
        bare = "nounits" in style or not units[field] or gpu[field] == _ABSENT
        return gpu[field] if bare else f"{gpu[field]} {units[field]}"

    header = [f"{field} [{units[field]}]" if units[field] else field for field in fields]
    rows = [[cell(gpu, field) for field in fields] for gpu in gpus]
    return [", ".join(row) for row in (rows if "noheader" in style else [header, *rows])]


def _table(gpus: list[Gpu]) -> list[str]:
    row = f"{{:>3}}  {{:{len(gpus[0]['name'])}}}  {{:16}}  {{}}".format
    return [
        row("GPU", "Name", "Bus-Id", "Memory-Usage"),
        *(
            row(g["index"], g["name"], g["pci.bus_id"], f"0MiB / {g['memory.total']}MiB")
            for g in gpus
        ),
    ]


def main() -> int:
    try:
        if not (description := os.environ.get("KBUNDLE_DRY_GPUS")):
            raise Refusal("needs KBUNDLE_DRY_GPUS. Pass the workload's environment on to it.")
        print(*answer(sys.argv[1:], description), sep="\n")
    except Refusal as refusal:
        print(f"This is kbundle's dry run, whose nvidia-smi {refusal}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
