name: tools
description: Installs the Rust of Cargo.toml, and puts the runner's conda on the PATH
runs:
  using: composite
  steps:
  - shell: bash
    run: |
      version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
      rustup toolchain install "$version" --component clippy,rustfmt --target aarch64-unknown-linux-gnu
      rustup default "$version"
      echo "$CONDA/condabin" >>"$GITHUB_PATH"
