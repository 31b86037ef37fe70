"""The registry of all benchmark cases, by name."""

from benchmarks.cases import auditing, fitting, interfaces, many_identities, operations, photos, release, scale

CASES = {
    case.name: case
    for module in (photos, fitting, operations, auditing, interfaces, release, scale, many_identities)
    for case in module.CASES
}
