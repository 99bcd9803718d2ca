# shellcheck shell=bash
# Sourced. `need PACKAGE...` puts their programs on PATH: those already there, else pinned ones installed in .tools.

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$project/.tools/bin:$PATH:/usr/sbin

# The engines would otherwise ask their makers for updates.
export CHECKPOINT_DISABLE=1

pinned() {
  case $1 in
    postgresql) echo "18.6 postgres initdb psql pg_isready pg_basebackup" ;;
    vault) echo "2.0.1 vault" ;;
    go-sops) echo "3.13.1 sops" ;;
    age) echo "1.3.1 age age-keygen" ;;
    opentofu) echo "1.11.5 tofu" ;;
    terraform) echo "1.15.5 terraform" ;;
    terragrunt) echo "1.0.6 terragrunt" ;;
    shellcheck) echo "0.11.0 shellcheck" ;;
    jq) echo "1.8.2 jq" ;;
    fish) echo "4.6.0 fish" ;;
    zsh) echo "5.9 zsh" ;;
  esac
}

need() {
  local package version programs program missing=() manager verb=create
  for package; do
    read -r version programs <<<"$(pinned "$package")"
    for program in $programs; do
      command -v "$program" >/dev/null || { missing+=("$package=$version") && break; }
    done
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! manager=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "error: install ${missing[*]}, or install micromamba, which fetches them" >&2
    return 1
  fi
  [ ! -d "$project/.tools/conda-meta" ] || verb=install
  echo "installing ${missing[*]} into .tools" >&2
  "$manager" "$verb" --yes --quiet --prefix "$project/.tools" --override-channels --channel conda-forge "${missing[@]}" >&2
}

# For what conda-forge lacks: `need_debian PROGRAM PACKAGE`.
need_debian() {
  command -v "$1" >/dev/null && return
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$2" >&2
  else
    echo "error: install $2" >&2
    return 1
  fi
}
