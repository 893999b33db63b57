"""The GPUs that the stand-in can be. The facts are those of NVIDIA's tuning guides."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    sm: int
    multiprocessors: int
    shared_kib: int  # the most for one block
    l2_mib: int
    driver_version: int = 13000

    def command(self, any_cubin=False):
        """With `any_cubin`, a build for other targets stands for one that has this GPU's."""
        facts = f"{self.sm} {self.multiprocessors} {self.shared_kib << 10} {self.l2_mib << 20}"
        return f"gpu {facts} {self.driver_version} {any_cubin:d}"


GPUS = {
    "T4": Gpu(sm=75, multiprocessors=40, shared_kib=64, l2_mib=4),
    "A100": Gpu(sm=80, multiprocessors=108, shared_kib=163, l2_mib=40),
    "Orin": Gpu(sm=87, multiprocessors=16, shared_kib=163, l2_mib=4),
    "RTX4090": Gpu(sm=89, multiprocessors=128, shared_kib=99, l2_mib=72),
    "H100": Gpu(sm=90, multiprocessors=132, shared_kib=227, l2_mib=50),
    "B200": Gpu(sm=100, multiprocessors=148, shared_kib=227, l2_mib=126),
    "RTX5090": Gpu(sm=120, multiprocessors=170, shared_kib=99, l2_mib=96),
}
