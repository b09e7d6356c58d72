#!/bin/sh
# Installs Redis or Valkey from the system's package manager, unless one is there already.
set -eu
has() { command -v "$1" >/dev/null; }
if has redis-server || has valkey-server; then exit 0; fi

sudo=$([ "$(id -u)" = 0 ] || echo sudo)
if has apt-get; then
  install="$sudo apt-get update -qq; $sudo apt-get install -y -qq redis-server"
elif has dnf; then
  install="$sudo dnf install -y valkey || $sudo dnf install -y redis"
elif has pacman; then
  install="$sudo pacman -S --noconfirm valkey"
elif has brew; then
  install="brew install redis"
else
  echo "Install redis-server or valkey-server: no package manager that we know is here." >&2
  exit 1
fi
echo "Warmfront needs a Redis server, and will now run: $install"
eval "$install"
