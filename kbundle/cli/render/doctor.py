from kbundle.cli.render import note, quote, say, short_path
from kbundle.model.targets import capability
from kbundle.pipeline.doctor import DoctorReport

_ISOLATION = {
    "overlay": "writes to an overlay, which is thrown away",
    "landlock": "may write only to $TMPDIR, caches and `writes`, under Landlock",
    None: "is refused unless `writes` has /, as there is no mount namespace and no Landlock",
}


def render(report: DoctorReport) -> None:
    say(
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        label="Versions",
    )
    for tool, version in report.compilers.items():
        say(f"{tool} {version or 'is not installed'}", label="Compiler")
    say(report.cache, label="Cache")
    say(_ISOLATION[report.isolation], label="Dry run")
    if report.driver:
        say(f"supports {report.driver}", label="Driver")
    if report.driver_problem and not report.error:  # The error repeats it.
        say(report.driver_problem, label="Driver", color="yellow")
    for number, device in enumerate(report.devices):
        say(
            f"{device.name}: capability {capability(device.sm)}, {device.sm_count} SMs, "
            f"{device.max_shared // 1024} KiB of shared memory for a block",
            label=f"GPU {number}",
        )
    for fit in report.fits:
        if report.bundle and not fit.problem:
            targets = ", ".join(map(str, fit.targets))
            say(f"{short_path(report.bundle)} runs on {fit.device}, with {targets}", label="Bundle")
    for part, names in report.patches.items():
        say(f"by kbundle.{part}", label="Patched")
        quote("\n".join(names))
    note(*report.notes)
