from kbundle.cli.render import counted, near, say, size, table
from kbundle.model.candidates import describe
from kbundle.pipeline.inspection import ExtractReport, InspectReport, VerifyReport


def render(report: InspectReport | VerifyReport | ExtractReport) -> None:
    match report:
        case VerifyReport():
            say(f"{near(report.bundle)}, {size(report.bytes)}, is whole", label="Verified")
            say(report.sha256, label="SHA-256")
        case ExtractReport():
            for file in report.files:
                say(file)
        case InspectReport():
            _inspect(report)


def _inspect(report: InspectReport) -> None:
    say(
        f"{report.name}: {counted(len(report.candidates), 'candidate')} of {report.built:,} built, "
        f"{size(report.bytes)} ({size(report.cubin_bytes)} unpacked)",
        label="Bundle",
    )
    say(", ".join(f"{tool} {version}" for tool, version in report.toolchain.items()), label="Tools")
    table(
        ["Kernel", "Parameters", "Target", ">Registers", ">Shared", "Hash"],
        (
            [c.kernel, describe(c.params), c.target, c.registers, c.static_shared, c.hash]
            for c in report.candidates
        ),
    )
