# Every wheel, runner and cell comes from build_matrix.yaml. See docs/releasing.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: release

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: Plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      release: ${{ steps.plan.outputs.release }}
      needed: ${{ steps.plan.outputs.needed }}
      builds: ${{ steps.plan.outputs.builds }}
      checks: ${{ steps.plan.outputs.checks }}
      gpu_checks: ${{ steps.plan.outputs.gpu_checks }}
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Read the manifests of the published releases
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: gh-pages
          path: site
          sparse-checkout: "*/manifest.json"
          sparse-checkout-cone-mode: false
          persist-credentials: false
      - &python
        uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - &tools
        run: python -m pip install --upgrade pip && python -m pip install --group release
      - id: plan
        run: python -m flash_attn_dist pipeline plan --tag "$GITHUB_REF_NAME" --site site >>"$GITHUB_OUTPUT"

  build:
    name: Build ${{ matrix.wheel }}
    needs: plan
    if: needs.plan.outputs.needed == 'true'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    continue-on-error: ${{ matrix.experimental }}
    timeout-minutes: 180
    permissions:
      contents: read
    steps:
      - *checkout
      - *python
      - *tools
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@0b201ec74fa43914dc39ae48a89fd1d8cb592756 # v1.13.0
      - run: python -m flash_attn_dist pipeline build "$WHEEL" --wheels wheelhouse --cibuildwheel
        env:
          WHEEL: ${{ matrix.wheel }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheelhouse-${{ matrix.wheel }}
          path: wheelhouse/*.whl
          if-no-files-found: error
          overwrite: true

  check:
    name: Check ${{ matrix.group }}
    needs: [plan, build]
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.checks) }}
    runs-on: ${{ matrix.runner }}
    continue-on-error: ${{ matrix.experimental }}
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - *checkout
      - *python
      - *tools
      - &wheel
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheelhouse-${{ matrix.wheel }}
          path: wheelhouse
      - run: python -m flash_attn_dist pipeline check "$GROUP" --wheels wheelhouse
        env:
          GROUP: ${{ matrix.group }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheelhouse-${{ matrix.group }}
          path: wheelhouse/*.passed
          if-no-files-found: error
          overwrite: true

  gpu:
    name: Run ${{ matrix.wheel }} on a GPU
    needs: [plan, check]
    if: needs.plan.outputs.gpu_checks != '[]'
    strategy:
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.gpu_checks) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - *checkout
      - *python
      - *tools
      - *wheel
      - run: python -m flash_attn_dist pipeline check "$GROUP" --wheels wheelhouse --gpu
        env:
          GROUP: ${{ matrix.group }}

  gather:
    name: Gather
    needs: [check, gpu]
    # The GPU job is skipped where the matrix names no runner for it.
    if: >-
      !cancelled() && needs.check.result == 'success'
      && contains(fromJSON('["success", "skipped"]'), needs.gpu.result)
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - *checkout
      - *python
      - *tools
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheelhouse-*
          merge-multiple: true
          path: wheelhouse
      - run: python -m flash_attn_dist pipeline gather --wheels wheelhouse --out dist
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: release
          path: dist
          if-no-files-found: error
          overwrite: true

  # The one job that may write. It runs none of the project's code or dependencies.
  publish:
    name: Publish
    needs: [plan, gather]
    if: ${{ !cancelled() && needs.gather.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write # pushes to gh-pages
      pages: write # asks for the site to be served
      id-token: write # signs the provenance
      attestations: write # stores it
    env:
      RELEASE: ${{ needs.plan.outputs.release }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: gh-pages
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
          path: ${{ env.RELEASE }}
      - uses: actions/attest-build-provenance@a2bbfa25375fe432b6a289bc6b6cd05ecd0c4c32 # v4.1.0
        with:
          subject-path: |
            ${{ env.RELEASE }}/*.whl
            ${{ env.RELEASE }}/*.tar.gz
      - name: Push one commit, so that the manifest is never there before its files
        run: |
          git config user.name github-actions
          git config user.email github-actions@users.noreply.github.com
          git add -- "$RELEASE"
          git diff --cached --quiet || git commit --message "Release $RELEASE"
          gh auth setup-git
          git push origin gh-pages
          gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
        env:
          GH_TOKEN: ${{ github.token }}
