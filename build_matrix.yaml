# What a release builds, and where each wheel is checked. docs/releasing.md explains every key.
# After an edit, run `flash-attn matrix`.
format: 1

# Where a release's files lie. The pipeline fills in {owner} and {repository}.
url: https://github.com/{owner}/{repository}/releases/download/v{release}
# Where the sources are, for the wheels' metadata and the manifest.
repository: https://github.com/{owner}/{repository}

# The release is also offered under these versions, as copies of its wheels.
versions:
  - 2.7.4.post1 # the commonest pin in READMEs and Dockerfiles; Transformer Engine 2.6 to 2.9
  - 2.8.2 # Transformer Engine 2.10 to 2.14
  - 2.8.3.post1 # on PyPI, and so in lock files
  - 2.8.3.post2 # what `pip freeze` writes for PyPI's newest
  - 2.8.3.post99 # wins an unpinned install, and is below Transformer Engine 2.19's limit

torch_index: https://download.pytorch.org/whl/{build}

# Each system, with its hosted runner.
os:
  linux-x86_64: ubuntu-24.04
  linux-aarch64: ubuntu-24.04-arm
  windows-x86_64: windows-2022
# The label of a linux-x86_64 runner with a GPU. If it is set, a release must pass there too.
gpu_runner:

# The library needs a driver, but nothing of torch's CUDA, so the CUDA 12 wheels serve 11.8 too.
# With no `archs`, a wheel has the release's targets, and all wheels of one nvcc share their GPU code.
wheels:
  cu12-linux-x86_64:
    os: linux-x86_64
    serves: [11, 12]
    nvcc: &cu12 12.9.86
    archs: &cu12_archs [75, 80, 87, 90, 100, 120] # Thor's drivers are new enough for the PTX
  cu13-linux-x86_64:
    os: linux-x86_64
    serves: [13]
    nvcc: &cu13 13.0.88
  cu12-linux-aarch64:
    os: linux-aarch64
    serves: [12]
    nvcc: *cu12
    archs: *cu12_archs
  cu13-linux-aarch64:
    os: linux-aarch64
    serves: [13]
    nvcc: *cu13
  cu12-windows-x86_64:
    os: windows-x86_64
    serves: [11, 12]
    nvcc: *cu12
    archs: *cu12_archs
    experimental: true
  cu13-windows-x86_64:
    os: windows-x86_64
    serves: [13]
    nvcc: *cu13
    experimental: true
  rocm: # Pure Python: Triton compiles the kernels at first use.
    serves: [rocm]

# The builds that PyTorch publishes: every CUDA build, and each release's newest ROCm.
# `flash-attn matrix --against-index` compares them with PyTorch's index.
torch:
  2.4:
    cuda: [11.8, 12.1, 12.4, rocm6.1]
    python: [3.10, 3.11, 3.12]
  2.5:
    cuda: [11.8, 12.1, 12.4, rocm6.2]
    python: [3.10, 3.11, 3.12, 3.13]
  2.6:
    cuda: [11.8, 12.4, 12.6, rocm6.2.4]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t]
  2.7:
    cuda: [11.8, 12.6, 12.8, rocm6.3]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t]
  2.8:
    cuda: [12.6, 12.8, 12.9, rocm6.4]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t]
  2.9:
    cuda: [12.6, 12.8, 12.9, 13.0, rocm6.4]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t, 3.14, 3.14t]
  2.10:
    cuda: [12.6, 12.8, 12.9, 13.0, rocm7.1]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t, 3.14, 3.14t]
  2.11:
    cuda: [12.6, 12.8, 12.9, 13.0, rocm7.2]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t, 3.14, 3.14t]
  2.12:
    cuda: [12.6, 12.9, 13.0, 13.2, rocm7.2]
    python: [3.10, 3.11, 3.12, 3.13, 3.13t, 3.14, 3.14t]
  2.13:
    cuda: [12.6, 12.9, 13.0, 13.2, rocm7.2]
    python: [3.10, 3.11, 3.12, 3.13, 3.14, 3.14t]
  2.14:
    cuda: [12.6, 13.0, 13.2, rocm7.14]
    python: [3.10, 3.11, 3.12, 3.13, 3.14, 3.14t]
  2.15:
    cuda: [13.2, 13.4, rocm10.0]
    python: [3.11, 3.12, 3.13, 3.14, 3.14t, 3.15, 3.15t]
    experimental: true
  2.16:
    cuda: [13.2, 13.4]
    python: [3.11, 3.12, 3.13, 3.14, 3.14t, 3.15, 3.15t]
    experimental: true

# A cell is left out if it matches every key of one entry.
exclude:
  - os: [linux-aarch64, windows-x86_64]
    cuda: rocm
    reason: PyTorch builds for ROCm on Linux x86-64 only.
  - torch: [2.4, 2.5, 2.6]
    cuda: rocm
    reason: The Triton kernels need Triton 3.3, which comes with torch 2.7.
    deliberate: true
  - os: linux-aarch64
    cuda: [11.8, 12.1]
    reason: PyTorch's CUDA builds for aarch64 begin with 12.4.
  - os: linux-aarch64
    torch: 2.6
    cuda: 12.4
    reason: On aarch64, torch 2.6 has CUDA 12.6 only.
  - os: linux-aarch64
    torch: 2.7
    cuda: 12.6
    reason: On aarch64, torch 2.7 has CUDA 12.8 only.
  - os: linux-aarch64
    torch: 2.8
    cuda: [12.6, 12.8]
    reason: On aarch64, torch 2.8 has CUDA 12.9 only.
  - os: windows-x86_64
    torch: [2.10, 2.11, 2.12, 2.13]
    cuda: 12.9
    reason: After torch 2.9.0, CUDA 12.9 is built for Linux only.
  - os: [linux-aarch64, windows-x86_64]
    torch: 2.5
    python: 3.13
    reason: Torch 2.5 has Python 3.13 on Linux x86-64 only.
  - os: windows-x86_64
    torch: 2.6
    python: 3.13t
    reason: Torch 2.6 has free-threading on Linux only.
  - torch: 2.12
    cuda: 12.9
    python: 3.13t
    reason: CUDA 12.9 came back in torch 2.12.1, which dropped Python 3.13t.
