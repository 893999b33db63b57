"""Completes a set of audited wheels into a release."""

from __future__ import annotations

from collections.abc import Sequence

from flash_attn_dist import VERSION
from flash_attn_dist.fingerprint import wheel_sources
from flash_attn_dist.formats.manifest import File, Manifest, Wheel
from flash_attn_dist.matrix.model import Matrix
from flash_attn_dist.release.builder import WheelBuilder
from flash_attn_dist.release.folder import ReleaseFolder


def assemble(
    matrix: Matrix, wheels: Sequence[Wheel], builder: WheelBuilder, out: ReleaseFolder
) -> Manifest:
    """Adds the sdist and flash-attn-3 to the wheels in the staging folder, and publishes all."""
    wheels = sorted(wheels, key=lambda wheel: wheel.content.file)
    hashes = {wheel.content.file: wheel.content.sha256 for wheel in wheels}
    sdist = File.of(builder.source.write_sdist(out.staging, hashes))
    served = {wheel.name for wheel in wheels}
    manifest = Manifest(
        version=VERSION,
        sources=wheel_sources(builder.source.root),
        wheels=tuple(wheels),
        others=(sdist, builder.build_adapter()),
        unserved=tuple(str(cell) for cell in matrix.cells if cell.wheel not in served),
    )
    out.publish(manifest)
    return manifest
