"""The build matrix: which wheels a release builds, and beside which torch each is checked."""
