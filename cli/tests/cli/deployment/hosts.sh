# The hosts for docs/recipes/operations.md, and stand-ins for the ssh, scp and systemctl that it uses.
#
# This is sourced in new network, mount and pid namespaces, which are the admin's machine. Each host
# has further network and mount namespaces. None has a name, so none can clash with another run's,
# and all go with the first process, however that ends.

set -euo pipefail
export WORK=$PWD

# Runs a command on a host.
on() { nsenter --target "$(cat "$WORK/hosts/$1/pid")" --net --mount env HOST="$1" "${@:2}"; }
ssh() { on "${1#root@}" bash -c "${*:2}"; }
scp() {
  [ "$1" != -r ] || shift
  local target=${*: -1}
  target=${target#root@}
  on "${target%%:*}" cp -r $(realpath "${@:1:$#-1}") "${target#*:}"
}

# Runs the installed unit's own command, as its own user. A node must end with 0 on SIGTERM.
systemctl() {
  local unit=/etc/systemd/system/${*: -1}.service state=$WORK/hosts/$HOST/unit complaints
  setting() { sed -n "s/^$1=//p" "$unit"; }
  case "$*" in
    daemon-reload)
      complaints=$(systemd-analyze verify /etc/systemd/system/phdfs-*.service 2>&1) &&
        [ -z "$complaints" ] && return
      echo "$complaints" >&2
      return 1 ;;
    # These settings belong to the real machine.
    "restart systemd-sysctl") return ;;
    "enable --now phdfs-"*) ;;
    "restart phdfs-"*)
      kill -TERM "$(cat "$state.pid")" || return
      until [ -s "$state.status" ]; do sleep 0.05; done
      [ "$(cat "$state.status")" = 0 ] || return ;;
    *) echo "no stand-in for systemctl $*" >&2 && return 1 ;;
  esac
  rm -f "$state".*
  {
    umask "$(setting UMask)"
    setpriv --reuid "$(setting User)" --regid "$(setting User)" --clear-groups \
      env -i LD_LIBRARY_PATH=/usr/local/lib $(setting ExecStart) &
    echo $! > "$state.pid"
    wait $!
    echo $? > "$state.status"
  } < /dev/null >> "$WORK/$HOST.log" 2>&1 &
  until [ -s "$state.pid" ]; do sleep 0.05; done
}
export -f systemctl

# An overlay would not do: in a user namespace, the real root's files cannot be copied up.
find /etc ! -perm -o=r -prune -o -print0 | tar --create --file etc.tar --no-recursion --null -T - 2>/dev/null

# Gives the caller's mount namespace a copy of all that is public in /etc.
own_etc() {
  mkdir -p "$1"
  tar --extract --file "$WORK/etc.tar" --no-same-owner -C "$1"
  mount --bind "$1/etc" /etc
  cp "$WORK/names" /etc/hosts
}

become_host() {
  own_etc "$1"
  # A shared RocksDB may lie where the nodes' user cannot read.
  local library dir
  library=$(ldd "$(command -v phdfs)" | awk '/librocksdb/ { print $3 }')
  [ -z "$library" ] || mount --bind "${library%/*}" /usr/local/lib
  for dir in /var/lib /srv /usr/local/bin; do
    mkdir -p "$1$dir"
    mount --bind "$1$dir" $dir
  done
  ip link set lo up
  echo $$ > "$1/pid"
  exec sleep infinity
}
export -f own_etc become_host

# Some names have only an IPv4 address, and some only an IPv6 one.
cat > names <<END
127.0.0.1 localhost
10.77.0.1 nn1
fd77::2 nn2
10.77.0.3 nn3
fd77::4 dn1
10.77.0.5 dn2
fd77::6 dn3
10.77.0.7 dn4
END

ip link set lo up
ip link add name switch type bridge mcast_snooping 0
ip link set switch up

# plug NUMBER PID [on HOST]: connects a namespace to the switch.
plug() {
  ip link add name "port$1" type veth peer name eth0 netns "$2"
  ip link set "port$1" master switch up
  "${@:3}" ip address add "10.77.0.$1/24" dev eth0
  "${@:3}" ip address add "fd77::$1/64" dev eth0 nodad
  "${@:3}" ip link set eth0 up
}

number=0
for host in nn1 nn2 nn3 dn1 dn2 dn3 dn4; do
  unshare --net --mount bash -ec 'become_host "$0"' "$WORK/hosts/$host" &
  until [ -s hosts/$host/pid ]; do kill -0 $! && sleep 0.05 || exit; done
  plug $((++number)) $! on $host
done
plug 99 $$
own_etc "$WORK/hosts/admin"
# A slow link keeps each of the admin's epochs and puts running for seconds, with little data.
for device in eth0 port99; do
  tc qdisc add dev $device root tbf rate 80mbit burst 128k latency 20ms
done
