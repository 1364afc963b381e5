# What both sides of the namespaces use.

# A kubelet wants these values, and by default writes them. No namespace covers them.
declare -A kubelet_sysctls=(
  [vm/overcommit_memory]=1
  [vm/panic_on_oom]=0
  [kernel/panic]=10
  [kernel/panic_on_oops]=1
  [kernel/keys/root_maxkeys]=1000000
  [kernel/keys/root_maxbytes]=25000000
)

passed() { echo "ok $1: $2"; }

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

eventually() { # WHAT COMMAND...
  local what=$1 deadline=$((SECONDS + 120)) said
  shift
  until said=$("$@" 2>&1); do
    ((SECONDS < deadline)) || fail "waited two minutes for $what${said:+: $said}"
    sleep 0.3
  done
}

prints() { # EXPECTED COMMAND...
  local got
  got=$("${@:2}") || return
  [[ $got == "$1" ]] || { echo "$2 gave '$got', not '$1'" >&2; return 1; }
}
