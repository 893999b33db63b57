# Compares build_matrix.yaml with what PyTorch and PyPI publish, and keeps one issue with the edit.
name: Matrix

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: matrix

defaults:
  run:
    shell: bash

jobs:
  compare:
    name: Compare
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      issues: write # proposes the edit
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - run: python -m pip install --upgrade pip && python -m pip install --group release
      - id: compare
        run: python -m flash_attn_dist matrix --against-index 2>&1 | tee report.txt
        continue-on-error: true
      - name: Propose the edit
        if: steps.compare.outcome == 'failure'
        run: |
          title="build_matrix.yaml differs from what is published"
          { echo '~~~diff'; head --bytes 60000 report.txt; printf '\n~~~\n'; } >body.md
          issues="repos/$GITHUB_REPOSITORY/issues"
          open=$(gh api --paginate "$issues?creator=github-actions%5Bbot%5D" --jq ".[] | select(.title == \"$title\").number")
          if [ -n "$open" ]; then
            gh api --silent --method PATCH "$issues/${open%%$'\n'*}" --field body=@body.md
          else
            gh api --silent "$issues" --raw-field title="$title" --field body=@body.md
          fi
        env:
          GH_TOKEN: ${{ github.token }}
