"""What a frozen app needs besides the modules that PyInstaller sees imported."""

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, copy_metadata

binaries = collect_dynamic_libs("flash_attn_dist")
# Client libraries find the package by its metadata.
datas = [*collect_data_files("flash_attn_dist", includes=["*.txt", "*.json"])]
datas += copy_metadata("flash-attn")
