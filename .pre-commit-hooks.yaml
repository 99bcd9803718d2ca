- id: tgstate
  name: no plaintext state, and no broken .enc file
  entry: tgstate verify --staged --quiet
  language: rust
  pass_filenames: false
  always_run: true
- id: tgstate-system
  name: no plaintext state, and no broken .enc file
  description: Uses the tgstate on PATH instead of building one.
  entry: tgstate verify --staged --quiet
  language: system
  pass_filenames: false
  always_run: true
