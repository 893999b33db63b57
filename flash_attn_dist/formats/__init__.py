"""The files of a release, which `release` writes and `fetch` reads: manifest, stamp and wheel."""
